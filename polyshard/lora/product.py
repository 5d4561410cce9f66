"""The product of an adapted layer: that of its base, plus the low-rank update."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from polyshard.core.backend import Tensor
from polyshard.core.errors import InputError
from polyshard.core.joining import joined, padded
from polyshard.core.nn.conversion import CurrentBatch
from polyshard.core.nn.dropout import Mask
from polyshard.core.nn.layers import Projection
from polyshard.core.nn.products import DenseMatmul, Operation, Wrapper
from polyshard.core.parallel.sharding import Split


@dataclass(frozen=True)
class Target:
    """One adapted logical matrix of a layer."""

    holder: Any  # the module that has its `lora_A`, `lora_B` and `lora_dropout`
    scale: float


class LoraProduct(Wrapper):
    """One layer's update. The factors of its fused parts act as one pair of matrices.

    `parts` has a `Target` for each adapted part of the layer, and the `Split` of each other.
    """

    def __init__(
        self, layer: Projection, parts: Sequence[Target | Split], current: CurrentBatch
    ) -> None:
        super().__init__(layer.product)
        self.mesh, self.ops = layer.mesh, layer.ops
        self.reads_source = layer.reads_source
        self.parts, self.current = parts, current
        self.holders = [part.holder for part in parts if isinstance(part, Target)]
        self.masks: list[Mask] = []  # each target's, while a compiled block runs

    def __call__(
        self, operation: Operation, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        y = self.inner(operation, x, weight, bias)
        if self.current.as_base_model:
            return y
        return operation.add(y, self._down(operation, x, y), self._b(y))

    def matrix(self, weight: Tensor, like: Tensor) -> Tensor:
        weight = self.inner.matrix(weight, like)
        if self.current.as_base_model:
            return weight
        return self.ops.matmul(self._b(weight), self._a(weight)) + weight

    def operands(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the operands with the rank as more features, so that no update is materialised."""
        ops = self.ops
        base_x, weight = self.inner.operands(x, weight)
        if self.current.as_base_model:
            return base_x, weight
        down = ops.cast(self._down(DenseMatmul(ops), x, x), x)
        return ops.concat([base_x, down], 1), ops.concat([weight, self._b(weight)], 1)

    def before_compiled_call(self) -> None:
        """Draw the dropout masks."""
        super().before_compiled_call()
        batch = self.current.batch(of_source=self.reads_source)
        if batch is None or self.current.as_base_model or not self._drops:
            return
        for holder in self.holders:
            a = holder.lora_A.weight
            self.masks.append(holder.lora_dropout.draw(batch, a.shape[1], a))

    def after_compiled_call(self) -> None:
        super().after_compiled_call()
        self.masks.clear()

    @property
    def _drops(self) -> bool:
        dropout = getattr(self.holders[0], "lora_dropout", None)  # an embedding has none
        has_rate = dropout is not None and dropout.training and dropout.p > 0
        return has_rate and self.current.with_dropout

    def _a(self, like: Tensor) -> Tensor:
        """Return the targets' A factors, one below another."""
        return joined(self.ops, [holder.lora_A(like) for holder in self.holders], 0)

    def _b(self, like: Tensor) -> Tensor:
        """Return the scaled B factors as a block-diagonal matrix, for one pass over the output."""
        ops = self.ops
        total_rank = sum(holder.lora_B.weight.shape[1] for holder in self.holders)
        rows, ranks_before = [], 0
        for part in self.parts:
            if isinstance(part, Split):
                rows.append(ops.zeros([part.widths[self.mesh.tp.rank], total_rank], like))
                continue
            b = part.holder.lora_B(like) * part.scale
            rows.append(padded(ops, b, 1, total_rank, ranks_before))
            ranks_before += b.shape[1]
        return joined(ops, rows, 0)

    def _down(self, operation: Operation, x: Tensor, like: Tensor) -> Tensor:
        """Apply the A factors to `x`, each under its own dropout mask."""
        if not self._drops:
            return operation(x, self._a(like))
        each = [
            operation(self._dropped(x, i), holder.lora_A(like))
            for i, holder in enumerate(self.holders)
        ]
        return joined(self.ops, each, -1)

    def _dropped(self, x: Tensor, target: int) -> Tensor:
        dropout = self.holders[target].lora_dropout
        if self.masks:
            return dropout.apply_mask(self.masks[target], x)
        batch = self.current.batch(of_source=self.reads_source)
        if batch and x.shape[0] in (batch.tokens, batch.tokens // batch.packed.sequence.size):
            return dropout(x, batch)
        raise InputError(
            "LoRA's dropout does not know which tokens this layer was given; call the whole model, "
            "or set its dropout to 0"
        )
