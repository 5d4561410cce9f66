"""Running a module forward and backward, and recording every call of every layer."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import partial, wraps
from typing import Any

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.paths import join
from polyshard.tools.compare.arrays import as_array, tensor_error
from polyshard.tools.compare.records import Call, Layer, Pass
from polyshard.tools.compare.subject import Subject

_RECURRENT = ("lstm", "gru", "rnn")
# PyTorch's attention also returns its weights, and Paddle's cells return the hidden state twice.
_COMPARED_OUTPUTS = {"multiheadattention": slice(1), "lstmcell": slice(-2, None)}
_COMPARED_OUTPUTS |= dict.fromkeys(("grucell", "rnncell"), slice(1))


class Tracer:
    """The recorder of one pass. It wraps each `forward`, since the frameworks' hooks all differ.

    `in_place` names the layers whose inputs are changed in place. If it is None, the pass is a
    survey that finds those layers. `random` names the layers whose own code is random.
    """

    def __init__(self, subject: Subject, in_place: Set[str] | None, random: Set[str]) -> None:
        self.subject = subject
        self.ops = subject.ops
        self.random = random
        self.is_survey = in_place is None
        self.in_place = set(in_place or ())
        self.record = Pass()
        self.stack: list[Call] = []
        self.failure: Exception | None = None
        self._inputs: list[tuple[Call, dict[str, Tensor]]] = []
        self._masks: list[tuple[Call, Array]] = []

    def run(self, inputs: Sequence[Array], training: bool) -> Pass:
        """Run the pass and return its record. An exception in the module is kept as `failure`."""
        subject = self.subject
        self.record.training = training
        with subject.borrowed(training):
            for path, layer in subject.modules.items():
                if subject.layers[path].kind in _RECURRENT and not layer.training:
                    # Paddle's kernel and cuDNN's have no backward pass in eval mode.
                    vars(layer).update(training=True, dropout=0.0)
                if path:
                    vars(layer)["forward"] = self._wrap(path, layer.forward)
            self._state = subject.fingerprint()
            tensors = [self._input(values) for values in inputs]
            try:
                result = self._call("", subject.module, tensors, {})
                if self.is_survey:
                    self._find_changed_inputs()
                else:
                    self._backward(result)
            except Exception as error:
                self._fail(self.record.calls[0], error)
            for path, layer in subject.modules.items():  # which may have replaced its buffers
                for name, x, is_buffer in self.ops.tensors(layer):
                    if is_buffer:
                        self.record.buffers[join(path, name)] = self.ops.numpy(x)
            for name, x in subject.tensors.items():
                if (grad := self.ops.take_grad(x)) is not None:
                    self.record.grads[name] = self.ops.numpy(grad)
        return self.record

    def observe(self, call: Call, side: str, tensors: dict[str, Tensor]) -> None:
        """Record the "input" or "output" tensors of `call`, and later their gradients."""
        call.values[side] = {key: self.ops.numpy(x) for key, x in tensors.items()}
        # A hook on a leaf, such as a parameter that a layer returns, would outlive the pass.
        tracked = (key for key, x in tensors.items() if self.ops.requires_grad(x) and not x.is_leaf)
        call.grads[side] = dict.fromkeys(tracked)
        if not self.is_survey:
            for key in call.grads[side]:
                tensors[key].register_hook(partial(self.observe_grad, call, side, key))

    def observe_grad(self, call: Call, side: str, key: str, grad: Tensor) -> Tensor | None:
        """Record a gradient. A subclass may return a tensor, which then replaces the gradient."""
        if grad is not None:
            call.grads[side][key] = self.ops.numpy(grad)
        return None

    def noise(self, call: Call, shape: tuple[int, ...]) -> Array:
        """Return the uniform numbers from which a dropout layer's mask is made."""
        return np.random.default_rng(call.index).random(shape, np.float32)

    def seed(self, key: str) -> int:
        """Return the seed of the random gradient that the model's output `key` is given."""
        return list(self.record.calls[0].values["output"]).index(key)

    def _input(self, values: Array) -> Tensor:
        x = self.ops.tensor(values, self.subject.like)
        # A leaf cannot be changed in place, and its clone can.
        return self.ops.require_grad(x).clone() if values.dtype.kind == "f" else x

    def _wrap(self, path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def traced(*args: Any, **kwargs: Any) -> Any:
            if self.stack:
                return self._call(path, forward, args, kwargs)
            # Activation checkpointing calls it again during the backward pass.
            if masks := [(call, mask) for call, mask in self._masks if call.path == path]:
                x = next(iter([*args, *kwargs.values()]))
                errors = [tensor_error(_first_input(c), self.ops.numpy(x)) for c, _ in masks]
                return self._drop(path, x, masks[int(np.argmin(errors))][1])
            return forward(*args, **kwargs)

        return traced

    def _call(
        self, path: str, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        self._note_draws()
        calls = self.record.calls
        layer = self.subject.modules[path]
        caller = self.stack[-1].index if self.stack else None
        call = Call(
            path, index=len(calls), caller=caller, training=layer.training, drops=self._drops(path)
        )
        call.is_random = path in self.random
        calls.append(call)
        if not self.is_survey and path not in self.in_place:
            args, kwargs = self._cloned(args, kwargs)
        inputs = self._tensors({**dict(enumerate(args)), **kwargs})
        if self.is_survey:
            self._inputs.append((call, inputs))
        self.observe(call, "input", inputs)
        self.stack.append(call)
        try:
            if call.drops:
                (x,) = inputs.values()
                mask = _mask(self.subject.layers[path], self.noise(call, tuple(x.shape)))
                self._masks.append((call, mask))
                result = self._drop(path, x, mask)
            else:
                result = forward(*args, **kwargs)
            self._note_draws()
            self.observe(call, "output", self._outputs(path, result))
        except Exception as error:
            self._fail(call, error)
            raise
        finally:
            call.end = len(calls)
            self.stack.pop()
        return result

    def _fail(self, call: Call, error: Exception) -> None:
        if error is not self.failure:
            self.failure = error
            call.error = f"{type(error).__name__}: {error}".strip()

    def _note_draws(self) -> None:
        """Mark the running call as random if a global generator has moved since the last look."""
        before = self._state
        self._state = self.subject.fingerprint()
        if self._state != before and self.stack:
            self.stack[-1].is_random = True

    def _cloned(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
        """Clone the inputs, so that their gradients come from this call and no residual path."""
        clones = {
            id(x): x.clone()
            for x in [*args, *kwargs.values()]
            if isinstance(x, self.ops.tensor_type) and self.ops.requires_grad(x)
        }
        new_args = [clones.get(id(x), x) for x in args]
        new_kwargs = {key: clones.get(id(x), x) for key, x in kwargs.items()}
        return new_args, new_kwargs

    def _find_changed_inputs(self) -> None:
        for call, inputs in self._inputs:
            before = call.values["input"]
            if any(tensor_error(before[key], self.ops.numpy(x)) for key, x in inputs.items()):
                self.in_place.add(call.path)

    def _tensors(self, value: Any, with_numbers: bool = False) -> dict[str, Tensor]:
        tensors = {}
        for key, item in _leaves(value):
            if isinstance(item, self.ops.tensor_type):
                tensors[key] = item
            elif with_numbers:
                values = as_array(item)
                if values is not None:
                    tensors[key] = self.ops.tensor(values, like=None)
        return tensors

    def _outputs(self, path: str, result: Any) -> dict[str, Tensor]:
        outputs = list(self._tensors(result, with_numbers=not path).items())
        return dict(outputs[_COMPARED_OUTPUTS.get(self.subject.layers[path].kind, slice(None))])

    def _drops(self, path: str) -> bool:
        """Return whether a layer is the framework's own dropout, and is active."""
        layer = self.subject.modules[path]
        described = self.subject.layers[path]
        is_dropout = described.kind == "dropout" and self.subject.is_from_framework(
            type(layer).forward
        )
        return bool(is_dropout and layer.training and described.settings["p"])

    def _drop(self, path: str, x: Tensor, mask: Array) -> Tensor:
        if not self.subject.layers[path].settings.get("inplace"):
            return x * self.ops.tensor(mask, x)
        x *= self.ops.tensor(mask, x)
        return x

    def _backward(self, result: Any) -> None:
        """Run the backward pass from a random gradient of each output.

        The gradient of a plain sum would be zero behind a norm or a softmax.
        """
        terms = []
        for key, y in self._outputs("", result).items():
            if self.ops.requires_grad(y):
                grad = np.random.default_rng([1, self.seed(key)]).standard_normal(tuple(y.shape))
                terms.append((y * self.ops.tensor(np.asarray(grad), y)).sum())
        if terms:
            sum(terms[1:], terms[0]).backward()


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping | tuple | list):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, join(key, str(name)))
    else:
        yield key, value


def _first_input(call: Call) -> Array:
    return next(iter(call.values["input"].values()))


def _mask(layer: Layer, noise: Array) -> Array:
    """Return the mask by which a dropout layer with these settings multiplies its input."""
    settings = layer.settings
    dims = range(noise.ndim)
    kept = np.atleast_1d(settings.get("dim", dims))  # along the other dimensions it is constant
    if spatial := re.search(r"(\d)d$", layer.type.lower()):
        leading = max(noise.ndim - int(spatial[1]), 2 if spatial[1] == "2" else 1)
        kept = np.array([0, -1] if settings.get("channels_last") else dims[:leading])
    noise = noise[tuple(slice(None if dim in kept % noise.ndim else 1) for dim in dims)]
    p = settings["p"]
    is_scaled = p < 1 and settings["mode"] == "upscale_in_train"
    return np.asarray((noise >= p) / (1 - p if is_scaled else 1))
