"""Finding a layer that uses a projection's weight itself, and would so compute with NF4's bytes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from polyshard.core.backend import Tensor
from polyshard.core.errors import InputError
from polyshard.core.nn.layers import Projection
from polyshard.core.nn.module import walk
from polyshard.core.nn.products import Operation, Wrapper
from polyshard.lora.adapter import matrices
from polyshard.models.spec import Spec
from polyshard.models.traits.probing import Probe


def check_only_products_read(spec: Spec, quantised: Collection[str]) -> None:
    """Refuse a model that cannot run without values once the `quantised` weights are hidden."""
    if spec.has_encoder:  # all of whose layers are our own
        return
    probe = Probe(spec)
    failing_anyway, stage = probe.failing_layers(), probe.stage
    for block in stage.blocks:
        for path, layer in walk(stage.ops, stage.module_of(block), block.path):
            if isinstance(layer, Projection) and min(matrices(layer, path)) in quantised:
                layer.product = _Hiding(layer)
    if readers := [path for path in probe.failing_layers() if path not in failing_anyway]:
        raise InputError(
            f"lora.quantize holds the weights of linear layers as bytes, and {readers[0]} reads "
            "such a weight itself; have it only call the linear layer, or list that layer's name "
            "in the `unquantised` of the spec's spelling"
        )


class _Hiding(Wrapper):
    """A product that takes its layer's weight away, and leaves an object that has no values."""

    def __init__(self, layer: Projection) -> None:
        super().__init__(layer.product)
        self.weight, layer.weight = layer.weight, object()
        layer.shardings["weight"] = replace(layer.shardings["weight"], in_nf4=True)

    def __call__(
        self, operation: Operation, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        return self.inner(operation, x, self.weight, bias)

    def matrix(self, weight: Tensor, like: Tensor) -> Tensor:
        return self.weight

    def operands(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return x, self.weight
