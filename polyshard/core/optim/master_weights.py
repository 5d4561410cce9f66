"""What training keeps of each parameter, in fp32, and how much of it each replica holds.

    zero   weights   gradients   moments
    0      whole     whole       whole
    1      whole     whole       a share
    2      whole     a share     a share
    3      a share   a share     a share

The model's own tensors are what blocks compute with. They may be in a narrower type, and at level 3
they are buffers that the blocks take turns in: one block computes while the next is prefetched.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from polyshard.core.backend import Tensor
from polyshard.core.base.kernels import AdamStep
from polyshard.core.parallel import buckets, gradients
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.pipeline.placement import Block
from polyshard.core.pipeline.stage import Stage
from polyshard.core.pipeline.tape import BlockHooks


class Master:
    def __init__(self, parameter: Parameter) -> None:
        mesh, shape = parameter.mesh, parameter.shape
        self.parameter = parameter
        self.local: Tensor | None = None  # gradient that the other replicas have yet to see
        self.grad: Tensor | None = None
        self.rows = buckets.own_rows(mesh.dp, shape[0]) if mesh.zero else None
        shape = buckets.share_shape(shape, mesh.dp.size) if mesh.zero else shape

        def zeros() -> Parameter:
            like = mesh.backend.tensor(np.zeros(1, np.float32))
            return self.holding(mesh.backend.zeros(shape, like))

        self.weight = zeros() if mesh.zero == 3 or mesh.precision != "fp32" else parameter
        self.moments = zeros(), zeros()

    def holding(self, tensor: Tensor) -> Parameter:
        return replace(self.parameter, tensor=tensor, rows=self.rows)


class Masters(BlockHooks):
    """Fill `weights`, then `publish` them. A step is `begin`, passes, `reduce` and `update`."""

    def __init__(self, model: Stage, recomputed: Collection[str] = ()) -> None:
        self.mesh, self.ops, self.recomputed = model.mesh, model.ops, recomputed
        by_name = {p.name: Master(p) for p in model.declared()}
        self.all = list(by_name.values())
        self.of = {b.path: [by_name[p.name] for p in model.declared([b])] for b in model.blocks}
        blocks = (
            block for stage in model.placement.stages_of(model.mesh.pp.rank) for block in stage
        )
        self._uses = [master for block in blocks for master in self.of[block.path]]
        self._left: Counter[Master] = Counter()  # backward passes, in this step
        self._ready: list[Master] = []
        self._sent: deque[tuple[list[Master], Callable[[], list[Tensor]]]] = deque()
        self._arriving: dict[str, Callable[[], None]] = {}  # by a prefetched block's path

    @property
    def weights(self) -> list[Parameter]:
        return [master.weight for master in self.all]

    @property
    def grads(self) -> list[Parameter]:
        return [master.holding(master.grad) for master in self.all if master.grad is not None]

    def publish(self) -> None:
        """Bring the model's tensors up to date with `weights`."""
        if self.mesh.zero < 3:
            kept = [master for master in self.all if master.weight is not master.parameter]
            self._spread(kept, [master.weight.tensor for master in kept])

    def provide(self, block: Block, upcoming: Iterable[Block]) -> None:
        """At ZeRO-3, all-gather the block's weights, and prefetch those up to the next layer."""
        if self.mesh.zero < 3:
            return
        wanted: list[Block] = []
        taken: set[int] = set()
        for each in (block, *upcoming):
            buffers = {id(master.parameter.tensor) for master in self.of[each.path]}
            if buffers & taken or any(earlier.is_layer for earlier in wanted[1:]):
                break
            wanted.append(each)
            taken |= buffers
        for path in [path for path in self._arriving if all(path != b.path for b in wanted)]:
            self._arriving.pop(path)()  # a block that the backward pass has passed over
        for each in wanted:
            if each.path not in self._arriving:
                masters = self.of[each.path]
                self._arriving[each.path] = self._gather(
                    masters, [m.weight.tensor for m in masters]
                )
        self._arriving.pop(block.path)()

    def recomputes(self, block: Block) -> bool:
        return block.path in self.recomputed

    def _spread(self, masters: Sequence[Master], values: Sequence[Tensor]) -> None:
        """Put `values`, which at ZeRO are this replica's shares, into the model's tensors."""
        if masters and not self.mesh.zero:
            with self.ops.no_grad():
                self.ops.overwrite_all([master.parameter.tensor for master in masters], values)
            return
        for bucket in buckets.fill(range(len(masters)), lambda i: masters[i].parameter.size):
            self._gather([masters[i] for i in bucket], [values[i] for i in bucket])()

    def _gather(self, masters: Sequence[Master], shares: Sequence[Tensor]) -> Callable[[], None]:
        ops, wholes = self.ops, [master.parameter.tensor for master in masters]
        with ops.no_grad():
            shares = [ops.cast(x, whole) for x, whole in zip(shares, wholes, strict=True)]
            return buckets.begin_gather(self.mesh.dp, shares, wholes)

    def begin(self, micro_batches: int) -> None:
        self._left = Counter(self._uses * micro_batches)
        for master in self.all:
            master.grad = None

    def collect(self, block: Block) -> None:
        """A bucket leaves as soon as it is final, and travels while earlier blocks run."""
        ops, eager = self.ops, self.mesh.zero >= 2
        for master in self.of[block.path]:
            self._left[master] -= 1
            if (grad := ops.take_grad(master.parameter.tensor)) is not None:
                master.local = ops.accumulate(master.local, grad)
                if eager or self._left[master] == 0:
                    self._ready.append(master)
        if eager or sum(master.parameter.size for master in self._ready) >= buckets.SIZE // 4:
            self._send(self._ready)

    def reduce(self) -> None:
        """Complete every gradient: over replicas, then over the other ranks that hold a copy."""
        while self._arriving:  # they would be stale after the update
            self._arriving.pop(next(iter(self._arriving)))()
        self._send([master for master in self.all if master.local is not None])
        self._receive(0)
        mesh, trained = self.mesh, [master for master in self.all if master.grad is not None]
        # Along the sequence, each rank has used a whole parameter on its own tokens only.
        whole = [m for m in trained if mesh.sequence and m.parameter.sharding.is_copied]
        tied = sorted((m for m in trained if m.parameter.stages), key=lambda m: m.parameter.name)
        for group, masters in [
            (mesh.tp, whole),
            *((mesh.group("pp", master.parameter.stages), [master]) for master in tied),
        ]:
            if masters:
                sums = buckets.begin_sum(group, [master.grad for master in masters])()
                for master, total in zip(masters, sums, strict=True):
                    master.grad = total

    def _send(self, masters: list[Master]) -> None:
        dp, self._ready = self.mesh.dp, []
        begin = buckets.begin_sum_shares if self.mesh.zero else buckets.begin_sum
        for bucket in buckets.fill(masters, lambda master: master.parameter.size):
            self._receive(1)  # each one under way holds a copy of its gradients
            grads = [master.local for master in bucket]
            self._sent.append((bucket, begin(dp, grads) if dp.size > 1 else grads.copy))
            for master in bucket:
                master.local = None

    def _receive(self, leaving: int) -> None:
        while len(self._sent) > leaving:
            bucket, wait = self._sent.popleft()
            for master, grad in zip(bucket, wait(), strict=True):
                master.grad = self.ops.accumulate(master.grad, grad)

    def squared_norm(self) -> Tensor:
        """Of the whole model's gradient, which still carries the loss scale."""
        return gradients.squared_norm(self.mesh, self.grads, self.mesh.zero > 0)

    def update(self, step: AdamStep) -> None:
        """One AdamW step, which decays matrices only, and frees the gradients."""
        ops, mesh = self.ops, self.mesh
        trained = [master for master in self.all if master.grad is not None]
        # Without master weights, ZeRO updates copies of its rows, so it takes a bucket at a time.
        copies = mesh.zero in (1, 2) and mesh.precision == "fp32"
        for bucket in buckets.fill(trained, lambda master: master.parameter.size * copies):
            with ops.no_grad():
                values = [
                    buckets.share_of(mesh.dp, m.parameter.tensor) if copies else m.weight.tensor
                    for m in bucket
                ]
                self._adamw(bucket, values, step)
            for master in bucket:
                master.grad = None
            if mesh.zero < 3 and values[0] is not bucket[0].parameter.tensor:
                self._spread(bucket, values)

    def _adamw(self, masters: Sequence[Master], values: Sequence[Tensor], step: AdamStep) -> None:
        rows: list[tuple[Tensor, ...]] = [
            (x, m.grad, *(moment.tensor for moment in m.moments))
            for x, m in zip(values, masters, strict=True)
        ]
        for is_matrix, scalars in ((True, step), (False, replace(step, weight_decay=0.0))):
            if chosen := [row for row in rows if (row[0].ndim > 1) == is_matrix]:
                params, grads, means, squares = map(list, zip(*chosen, strict=True))
                self.ops.adamw(params, grads, means, squares, scalars)
