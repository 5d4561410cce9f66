"""LoRA: a frozen matrix W acts as W + scale * B @ A, where A and B have a low rank and train.

Each logical matrix has its own factors, under PEFT's names, whether or not it is fused here. The
factor on the divided side of a layer is divided like it, and the other is copied. So the update
joins the layer's own all-reduce, and tensor parallelism sends no more activations.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.joining import joined, padded
from polyshard.core.nn.dropout import Dropout, Mask
from polyshard.core.nn.layers import Projection, VocabParallelEmbedding
from polyshard.core.nn.module import Container, Module, walk
from polyshard.core.parallel import mappings
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Sharding, Split
from polyshard.core.paths import leaf, parent

FACTORS = ".lora_A.weight", ".lora_B.weight"  # how their names end


@dataclass(frozen=True)
class Adapter:
    """Where a model has LoRA. Modules are named by their paths in Hugging Face's model."""

    ranks: Mapping[str, int]  # of each target
    alphas: Mapping[str, float]
    dropout: float = 0.0
    rslora: bool = False
    # The layers that train whole. A tied table that stays tied is named by its weight instead.
    also_train: Sequence[str] = ()

    def scale(self, target: str) -> float:
        rank = self.ranks[target]
        return self.alphas[target] / (math.sqrt(rank) if self.rslora else rank)

    def owns(self, name: str) -> bool:
        """Whether a logical tensor is the adapter's, and not the base's."""
        return name.endswith(FACTORS) or not self._whole.isdisjoint((name, parent(name)))

    @cached_property
    def _whole(self) -> frozenset[str]:
        return frozenset(self.also_train)

    def attach(self, module: Module, path: str, running: Running, mesh: Mesh) -> None:
        """Give the targets in a block their factors, not yet filled."""
        found = dict(walk(mesh.backend, module, path))
        for at, layer in found.items():
            if not isinstance(layer, Projection):
                continue
            parts: list[_Target | Split] = []
            for name, splits in matrices(layer, at).items():
                if name not in self.ranks:
                    parts += splits
                    continue
                host: Any = layer
                if name != at:
                    setattr(found[parent(name)], leaf(name), host := Container(mesh))
                _add_factors(host, mesh, layer, splits, self.ranks[name], self.dropout)
                parts.append(_Target(host, self.scale(name)))
            if any(isinstance(part, _Target) for part in parts):
                layer.lora = _Branch(mesh, parts, running, layer.reads_source)


def matrices(layer: Module, path: str) -> dict[str, tuple[Split, ...]]:
    """The paths of a layer's logical matrices, and how each is divided."""
    sharding = layer.shardings["weight"]
    named = zip(sharding.modules, sharding.parts, strict=False)
    return {f"{parent(path)}.{name}": (part,) for name, part in named} or {path: sharding.parts}


@dataclass
class Running:
    """The batches that the running block was given, since a linear layer is called without them.

    Compiled layers read only the flags. A batch that a tracing compiler reaches from a module has
    its lengths built in, so each new length would be compiled anew.
    """

    batches: Sequence[Batch] = ()
    with_adapter: bool = True
    with_dropout: bool = True

    @contextmanager
    def block(self, batches: Sequence[Batch], compiled: Sequence[Projection]) -> Iterator[None]:
        """Around a block's call. If it is compiled, the masks of its layers are drawn first."""
        self.batches, step = batches, batches[0].step
        self.with_adapter, self.with_dropout = step.with_adapter, step.dropout != "off"
        branches = [layer.lora for layer in compiled if isinstance(layer.lora, _Branch)]
        try:
            for branch in branches:
                branch.draw_masks()
            yield
        finally:
            self.batches, self.with_adapter, self.with_dropout = (), True, True
            for branch in branches:
                branch.masks.clear()

    def batch(self, is_source: bool) -> Batch | None:
        """The block's own batch, or the one that its cross-attention attends to."""
        if not self.batches:
            return None
        if not is_source:
            return self.batches[0]
        return self.batches[1] if len(self.batches) > 1 else self.batches[0].source

    def rows_of(self, x: Tensor, is_source: bool) -> Batch:
        """The batch whose tokens are the rows of `x`."""
        batch = self.batch(is_source)
        if batch is None or x.shape[0] not in (batch.tokens, batch.tokens // batch.share[1]):
            raise InputError(
                "LoRA's dropout does not know which tokens this layer was given; call the whole "
                "model, or set its dropout to 0"
            )
        return batch


class Factor(Module):
    """A or B. Inside a tensor-parallel region, copies of it sum their gradients."""

    def __init__(self, mesh: Mesh, sharding: Sharding, is_inside: bool) -> None:
        super().__init__(mesh)
        self.is_inside = is_inside
        self.weight = self.declare("weight", sharding)

    def forward(self, like: Tensor) -> Tensor:
        tp, sharding, weight = self.mesh.tp, self.shardings["weight"], self.weight
        if not sharding.is_copied:
            weight = mappings.share_rows(tp, weight, sharding.parts)
        elif self.is_inside and not self.mesh.layout.sequence:  # or else the reducer sums it
            weight = mappings.copy_to(tp, weight)
        return self.ops.cast(weight, like)

    def extra_repr(self) -> str:
        return f"local={tuple(self.weight.shape)}"


def _add_factors(
    host: Any, mesh: Mesh, layer: Projection, splits: tuple[Split, ...], rank: int, dropout: float
) -> None:
    """They start as PEFT's do: one is zero, so that the model is still its base."""
    base, size = layer.shardings["weight"], sum(split.size for split in splits)
    shape, stack = base.shape, base.stack

    def whole(count: int) -> tuple[Split, ...]:
        return (Split.copies(count, mesh.tp.size),)

    if isinstance(layer, VocabParallelEmbedding):
        a = Sharding((size, rank), 0, splits, transposed=True)
        b = Sharding((shape[1], rank), 0, whole(shape[1]), std=1)
    else:
        is_row = base.dim == 1
        inputs, outputs = (splits, whole(shape[0])) if is_row else (whole(shape[1]), splits)
        std = (3 * shape[1]) ** -0.5
        a = Sharding((rank, shape[1]), 1, inputs, std=std, uniform=True, stack=stack)
        b = Sharding((shape[0] if is_row else size, rank), 0, outputs, stack=stack)
        features = inputs[0] if layer.is_inside else None
        host.lora_dropout = Dropout(mesh, 0 if stack else dropout, features)
        if not layer.training:
            host.lora_dropout.eval()
    host.lora_A, host.lora_B = (Factor(mesh, each, layer.is_inside) for each in (a, b))


@dataclass(frozen=True)
class _Target:
    host: Any  # the module that holds its factors
    scale: float


@dataclass(frozen=True)
class _Branch:
    """One layer's `LowRank`. The factors of its fused parts act as one pair of matrices."""

    mesh: Mesh
    parts: Sequence[_Target | Split]  # a `Split` for each that has no adapter
    running: Running
    reads_source: bool
    masks: list[Mask] = field(default_factory=list)  # each target's, while a compiled block runs

    @property
    def is_on(self) -> bool:
        return self.running.with_adapter

    @property
    def _hosts(self) -> list[Any]:
        return [part.host for part in self.parts if isinstance(part, _Target)]

    @property
    def _drops(self) -> bool:
        dropout = getattr(self._hosts[0], "lora_dropout", None)  # an embedding has none
        has_rate = dropout is not None and dropout.training and dropout.p > 0
        return has_rate and self.running.with_dropout

    def draw_masks(self) -> None:
        """Before a compiled call, whose graph the host's work for each mask would break."""
        if self.is_on and self._drops and (batch := self.running.batch(self.reads_source)):
            for host in self._hosts:
                a = host.lora_A.weight
                self.masks.append(host.lora_dropout.draw(batch, a.shape[1], a))

    def table(self, like: Tensor) -> Tensor:
        return self._hosts[0].lora_A(like)

    def down(self, x: Tensor) -> Tensor:
        ops, hosts = self.mesh.backend, self._hosts
        if not self._drops:
            return ops.linear(x, joined(ops, [host.lora_A(x) for host in hosts], 0))
        each = [ops.linear(self._dropped(x, i), host.lora_A(x)) for i, host in enumerate(hosts)]
        return joined(ops, each, -1)

    def _dropped(self, x: Tensor, target: int) -> Tensor:
        """`x` under the mask of one target. Each has a mask of its own."""
        dropout = self._hosts[target].lora_dropout
        if self.masks:
            return dropout.apply_mask(self.masks[target], x)
        return dropout(x, self.running.rows_of(x, self.reads_source))

    def up(self, like: Tensor) -> Tensor:
        ops, rows, before = self.mesh.backend, [], 0
        total = sum(host.lora_B.weight.shape[1] for host in self._hosts)
        for part in self.parts:  # block-diagonal, so that the output is passed over once
            if isinstance(part, Split):
                rows.append(ops.zeros([part.widths[self.mesh.tp.rank], total], like))
                continue
            b = part.host.lora_B(like) * part.scale
            rows.append(padded(ops, b, 1, total, before))
            before += b.shape[1]
        return joined(ops, rows, 0)
