"""DPO's reference: the log-probabilities of each pair's answers under the starting model.

No second model is held. A new adapter leaves its base as it was, so the model is then simply run
with the adapter off. Otherwise the figures are computed before the first step, and kept.
"""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import IGNORE, Batch, Sample, Step
from polyshard.core.nn.loss import LMHead
from polyshard.core.parallel.sharding import part_of
from polyshard.core.pipeline import schedules
from polyshard.core.pipeline.executor import Executor
from polyshard.core.pipeline.micro_batches import LocalBatch
from polyshard.core.pipeline.tape import BlockHooks
from polyshard.data.samples import Samples
from polyshard.models import SPECS, Spec
from polyshard.models.interface.model import Model
from polyshard.objectives.dpo import log_probabilities
from polyshard.weights.checkpoints.reading import Checkpoint

FILE = "reference.npy"  # in a checkpoint
_RECORD = np.dtype([("key", "<u8"), ("answers", "<f8", 2)])


class Reference:
    """`is_live` says that the model without its adapter is the starting model."""

    def __init__(
        self, model: Model, hooks: BlockHooks, micro_batch_size: int, is_live: bool
    ) -> None:
        self.model, self.hooks, self.micro_batch_size = model, hooks, micro_batch_size
        self.is_live = is_live
        self.known: dict[int, Array] = {}  # by a hash of the pair's tokens

    def attach(self, local: LocalBatch) -> None:
        """Give this rank's pairs their reference. Only the last stage needs it."""
        local.samples = [with_shared_prompt(pair, self.model.spec) for pair in local.samples]
        if self.is_live:
            found = self._measure(local, with_adapter=False)
        else:
            found = [self.known[_key(pair)] for pair in local.samples]
        for i, answers in enumerate(found):
            local.samples[i] = replace(local.samples[i], reference=answers)

    def missing(self, pairs: Sequence[Sample]) -> Samples:
        """Those of `pairs` that are not known. Each rank looks at some of them."""
        world, places = self.model.mesh.world, list(range(0 if self.is_live else len(pairs)))
        if places and self.known:
            mine = part_of(len(pairs), world.size, world.rank)
            found = world.exchange([i for i in mine if _key(pairs[i]) not in self.known])
            places = [i for each in found for i in each]
        return Samples(len(places), lambda chosen: [pairs[places[i]] for i in chosen.tolist()])

    def compute(
        self,
        pairs: Sequence[Sample],
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        """With the model as it is now. Every rank calls this."""
        mesh, mine = self.model.mesh, list[tuple[int, list[float]]]()
        stride = self.micro_batch_size * mesh.batch_group.size * mesh.pp.size * 2
        for start in range(0, len(pairs), stride):
            local = LocalBatch(mesh, _part(pairs, start, stride))
            local.samples = [with_shared_prompt(pair, self.model.spec) for pair in local.samples]
            found = zip(local.samples, self._measure(local, with_adapter=True), strict=False)
            mine += [(_key(pair), answers.tolist()) for pair, answers in found if not mesh.tp.rank]
            on_progress(min(start + stride, len(pairs)), len(pairs))
        for each in mesh.world.exchange(mine):
            self.known |= {key: np.array(answers) for key, answers in each}

    def is_of_model(self, pairs: Sequence[Sample], tolerance: float) -> bool:
        """Whether the model as it is now gives the known figures of `pairs`. All ranks call it."""
        stored, self.known = self.known, {}
        self.compute(pairs)
        fresh, self.known = self.known, stored
        shared = fresh.keys() & stored.keys()
        return all(np.allclose(fresh[key], stored[key], tolerance, tolerance) for key in shared)

    def files(self) -> dict[str, bytes]:
        if self.is_live:
            return {}
        np.save(content := io.BytesIO(), np.array(list(self.known.items()), _RECORD))
        return {FILE: content.getvalue()}

    def restore(self, checkpoint: Checkpoint) -> None:
        self.is_live = FILE not in checkpoint.manifest["files"]
        if not self.is_live:
            records = np.load(checkpoint.source / FILE)
            self.known = dict(zip(records["key"].tolist(), records["answers"], strict=True))

    def _measure(self, local: LocalBatch, with_adapter: bool) -> list[Array]:
        ops, recorder = self.model.ops, _Recorder()
        step = Step(objective=recorder, dropout="off", with_adapter=with_adapter)
        executor = Executor(
            self.model, local.micro_batches(self.micro_batch_size, step), self.hooks
        )
        with ops.no_grad():
            executor.run(schedules.forward_only)
        return list(ops.numpy(ops.concat(recorder.found, 0))) if recorder.found else []


@dataclass
class _Recorder:
    """An objective that keeps the log-probabilities, and has no loss."""

    reports: ClassVar[tuple[str, ...]] = ()
    found: list[Tensor] = field(default_factory=list)

    def count(self, samples: Sequence[Sample]) -> int:
        return len(samples)

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch) -> Tensor:
        sums = log_probabilities(head, hidden, batch)  # of fillers too, for the other ranks' sake
        self.found += [sums] if batch.samples[0].number >= 0 else []
        return head.ops.widen(head.ops.zeros([], hidden))


def with_shared_prompt(pair: Sample, spec: Spec) -> Sample:
    """The tokens with which both documents begin, and that predict nothing, are computed once.

    That takes a model whose tokens meet only in causal attention, and whose RoPE does not depend on
    a document's length. A plugin's model is not known to be one.
    """
    is_known = type(spec) in SPECS.values() and not spec.has_encoder
    if not is_known or any(scaling.switch for scaling in spec.rope_scalings):
        return pair
    assert pair.targets is not None
    first, size = pair.lengths[0], min(pair.lengths) - 1
    chosen, rejected = slice(size), slice(first, first + size)
    is_same = pair.input_ids[chosen] == pair.input_ids[rejected]
    is_same &= (pair.targets[chosen] == IGNORE) & (pair.targets[rejected] == IGNORE)
    return replace(pair, shared=int(np.append(is_same, False).argmin()))


def _part(pairs: Sequence[Sample], start: int, most: int) -> Samples:
    size = min(most, len(pairs) - start)
    return Samples(size, lambda places: [pairs[start + i] for i in places.tolist()])


def _key(pair: Sample) -> int:
    arrays: list[Any] = [pair.input_ids, pair.position_ids, pair.targets]
    arrays += [pair.source.input_ids] if pair.source else []
    content = np.concatenate([[len(pair.input_ids)], *arrays]).astype("<i8").tobytes()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
