"""The native module that holds a model's weights and runs its program."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any

from polyshard.core.backend import Backend, Tensor
from polyshard.core.errors import InputError
from polyshard.tracing.recording import Input, Recording


def native_module(ops: Backend, recording: Recording, weights: Mapping[str, Tensor]) -> Any:
    """Return a module in evaluation mode, which has `weights` at their paths in the model."""
    graph_ops, program, inputs = ops.graph_ops(), recording.program, recording.inputs
    paths = {name: paths[0] for name, paths in recording.weights.items()}
    signature = _signature(inputs)
    small = min(weights, key=lambda name: math.prod(weights[name].shape))

    def forward(self: Any, *arguments: Any, **named: Any) -> Tensor:
        given = signature.bind(self, *arguments, **named).arguments
        given = {name: x for name, x in given.items() if x is not None}
        _check_inputs(inputs, given)

        def read(name: str) -> Tensor:
            if name in given:
                return given[name]
            if name in inputs:
                each = inputs[name]
                ids = given[each.ids]
                ids = ids if each.is_integer else graph_ops.cast(ids, graph_ops.widen(read(small)))
                return ids * 0 + each.default
            # A tracer may stand in for the module and its tensors, so they are looked up each time.
            return functools.reduce(getattr, paths.get(name, name).split("."), self)

        return program.run(graph_ops, read)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    module = type("Traceable", (ops.Module,), {"forward": graph_ops.traced_by_running(forward)})()
    for name, each in recording.weights.items():
        for path in each:
            setattr(*_place(ops, module, path), weights[name])
    like = ops.widen(weights[small])
    for path, values in recording.constants.items():
        graph_ops.add_buffer(*_place(ops, module, path), ops.tensor(values, like))
    module.eval()
    return module


def _signature(inputs: Mapping[str, Input]) -> inspect.Signature:
    """Return the signature that exporters read. All inputs but the first have a default of None."""
    parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    first, *rest = inputs
    optional = (parameter(name, default=None) for name in rest)
    return inspect.Signature([parameter("self"), parameter(first), *optional])


def _check_inputs(inputs: Mapping[str, Input], given: Mapping[str, Tensor]) -> None:
    for name, each in inputs.items():
        if name not in given and each.default is not None:
            continue
        x: Any = given.get(name)
        if getattr(x, "ndim", None) != 2:
            shape = f" of shape {tuple(x.shape)}" if hasattr(x, "shape") else ""
            raise InputError(
                f"{name} is a {type(x).__name__}{shape}; give a tensor of [batch, length]"
            )
        if each.is_integer and "int" not in str(x.dtype).lower():
            other = "" if each.default is None else f", or make its default {each.default}.0"
            raise InputError(f"{name} is {x.dtype}, and is read as integers; pass int64{other}")
        wanted = given["input_ids"].shape[0], given[each.ids].shape[1]
        sizes = *x.shape, *wanted
        is_known = all(isinstance(size, int) and size >= 0 for size in sizes)  # as when not traced
        if is_known and sizes[:2] != wanted:
            raise InputError(f"{name} has shape {sizes[:2]}; give {wanted}, as the ids have")


def _place(ops: Backend, module: Any, path: str) -> tuple[Any, str]:
    """Return the submodule that holds `path` and its name there. Missing ones are added."""
    *names, leaf = path.split(".")
    for name in names:
        if not hasattr(module, name):
            setattr(module, name, ops.Module())
        module = getattr(module, name)
    return module, leaf
