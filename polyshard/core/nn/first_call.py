"""The checks that a parallel layer makes when a user's own module first calls it.

The layer cannot see the modules around it. If their weights or their dropout differ between
tensor-parallel ranks, though, so does its input or the gradient of its output.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from polyshard.core.backend import Tensor
from polyshard.core.parallel.agreement import (
    SEED_ALIKE,
    check_divided,
    check_same,
    check_unwrapped,
    sample,
)
from polyshard.core.parallel.drift import Drift
from polyshard.core.parallel.mappings import Mapping
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.parameter import Parameter

# The place and name of each layer's argument that is whole on every rank.
_WHOLE = {
    "ColumnParallelLinear.forward": (0, "x"),
    "RowParallelLinear.forward": (0, "x"),
    "VocabParallelEmbedding.forward": (0, "input_ids"),
    "ParallelCrossEntropy.forward": (1, "labels"),
    "Head.forward": (0, "hidden"),
}
_FIX = f"give all ranks of mesh.tp the same batch, and {SEED_ALIKE}"


def can_check(layer: type, mesh: Mesh) -> bool:
    return mesh.tp.size > 1 and not mesh.layout.sequence and _name_of(layer) in _WHOLE


class FirstCall:
    """A mixin that checks a layer's first call in training, and its first in evaluation.

    Every call also looks for a data-parallel wrapper, which takes no communication. The copies of
    a bias are compared at the training calls 1, 2, 4, 8 and so on.
    """

    checked_modes: tuple[tuple[bool, bool], ...] = ()
    training_calls = 0

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.record_initial_shards()

    def record_initial_shards(self: Any) -> None:
        """Sample the freshly loaded shard, so that a later broadcast over it can be detected."""
        is_divided = "weight" in self.shardings and not self.shardings["weight"].is_copied
        self.initial_sample = sample(self.ops, self.weight) if is_divided else None
        self.drift = Drift()

    def forward(self: Any, *inputs: Any, **named: Any) -> Tensor:
        forward = super().forward  # type: ignore[misc]
        if self.initial_sample:
            check_unwrapped(self.mesh.tp, self.weight)
        if not self.ops.is_compiling() and self.training and self.ops.is_recording():
            self.training_calls += 1
            if self.training_calls.bit_count() == 1:
                _check_copies(self)
        if (mode := (self.training, self.ops.is_recording())) in self.checked_modes:
            return forward(*inputs, **named)
        y = self.ops.eager(_checked)(self, forward, *inputs, **named)
        self.checked_modes += (mode,)
        return y


def _check_copies(layer: Any) -> None:
    copies = [
        Parameter(layer.mesh, f"a {type(layer).__name__}'s {name}", getattr(layer, name), sharding)
        for name, sharding in layer.shardings.items()
        if sharding.is_copied
    ]
    if copies:
        layer.drift.check([layer.mesh.tp], copies)


def _checked(layer: Any, forward: Any, *inputs: Any, **named: Any) -> Tensor:
    ops, tp, kind = layer.ops, layer.mesh.tp, type(layer).__name__
    if layer.initial_sample:
        check_divided(tp, layer.weight, layer.initial_sample)
    if not getattr(layer, "input_is_parallel", False):
        place, name = _WHOLE[_name_of(layer._neutral)]
        x = inputs[place] if place < len(inputs) else named.get(name)
        check_same([tp], {f"the argument {name} of a {kind}": x}, _FIX)
    y = forward(*inputs, **named)
    if not (getattr(layer, "gather_output", True) and ops.requires_grad(y)):
        return y
    return ops.apply(Mapping(lambda y: y * 1, partial(_same_gradient, layer)), y)


def _same_gradient(layer: Any, grad: Tensor) -> Tensor:
    check_same([layer.mesh.tp], {f"the gradient that reaches a {type(layer).__name__}": grad}, _FIX)
    return grad


def _name_of(layer: type) -> str:
    """Return the name of the layer's `forward`, since a subclass's may take other arguments."""
    return getattr(getattr(layer, "forward", None), "__qualname__", "")
