"""A user's module: its layers and weights in neutral terms, and keeping its state as it was."""

from __future__ import annotations

import random
import re
import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.errors import InputError
from polyshard.core.paths import join
from polyshard.core.registry import discover
from polyshard.tools.compare.records import Layer, Recording, Weight

_KINDS = {
    "syncbatchnorm": "batchnorm",
    "simplernn": "rnn",
    "simplernncell": "rnncell",
    "nondynamicallyquantizablelinear": "linear",
}
_SETTINGS = {"epsilon": "eps", "variance_epsilon": "eps", "slope": "negative_slope"}
# By kind of layer, a setting for which None is a value, and is compared like any other.
_OPTIONAL = {"embedding": "padding_idx", "batchnorm": "momentum"}
_CONTAINERS = (dict, OrderedDict, list, set)


class Inspector(Protocol):
    """The interface of a backend's `inspector`. The frameworks spell everything else alike."""

    module_type: type
    tensor_type: type[Any]
    has_biased_variance: bool  # in batch norm's running average
    setting_notes: dict[str, str]  # what a report adds to a setting whose value is translated

    def children(self, layer: Any) -> dict[str, Any]: ...

    def tensors(self, layer: Any) -> Iterator[tuple[str, Tensor, bool]]:
        """Yield the layer's own parameters and saved buffers: (PyTorch name, tensor, is_buffer)."""

    def is_transposed(self, layer: Any) -> bool:
        """Return whether `layer` is a linear layer whose weight is [in, out]."""

    def translate(self, layer: Any, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the layer's `settings` with PyTorch's names and meanings."""

    def tensor(self, values: Array, like: Tensor | None) -> Tensor:
        """Copy `values` to the device of `like`. Floats take its type, or else the default one."""

    def numpy(self, x: Tensor) -> Array: ...

    def overwrite(self, x: Tensor, values: Array) -> None:
        """Change `x` in place, without autograd noticing."""

    def take_grad(self, x: Tensor) -> Tensor | None:
        """Return the gradient of `x` and clear it."""

    def requires_grad(self, x: Tensor) -> bool: ...

    def require_grad(self, x: Tensor) -> Tensor: ...

    def enable_grad(self) -> Any: ...

    def random_state(self) -> object:
        """Return a value that changes when the framework draws a random number."""

    def keeping_random_state(self) -> Any: ...


class Subject:
    """One of the two modules under comparison, with its layers and weights in neutral terms."""

    def __init__(self, module: Any, role: str) -> None:
        self.module = module
        self.framework, self.ops = _find_inspector(module, role)
        self.modules: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}  # by owner
        self.weights: dict[str, Weight] = {}
        self._add("", module, {})
        self.layers = {path: self._describe(layer) for path, layer in self.modules.items()}
        floats = (w.owner for w in self.weights.values() if w.values.dtype.kind == "f")
        self.like = self.tensors.get(next(floats, ""))  # for the inputs' type and device

    def _add(self, path: str, layer: Any, seen: dict[int, str]) -> None:
        self.modules[seen.setdefault(id(layer), path)] = layer
        for leaf, tensor, is_buffer in self.ops.tensors(layer):
            name = join(path, leaf)
            owner = seen.setdefault(id(tensor), name)
            values = self.ops.numpy(self.tensors.setdefault(owner, tensor))
            is_transposed = self.ops.is_transposed(layer) and leaf.startswith("weight")
            self.weights[name] = Weight(
                layer=path,
                owner=owner,
                values=values.T if is_transposed else values,
                is_buffer=is_buffer,
                is_transposed=is_transposed,
            )
        for leaf, child in self.ops.children(layer).items():
            if id(child) not in seen:
                self._add(join(path, leaf), child, seen)

    def _describe(self, layer: Any) -> Layer:
        own = type(layer)
        bases = own.__mro__[: own.__mro__.index(self.ops.module_type)]
        stock = next((base for base in bases if self.is_from_framework(base)), None)
        kind = re.sub(r"\dd", "", (stock or own).__name__.lower())
        kind = "linear" if self.ops.is_transposed(layer) else _KINDS.get(kind, kind)
        settings = {}
        for key, value in vars(layer).items():
            plain = _plain(value)
            if plain is not None and key != "training":
                name = key.lstrip("_")
                settings[_SETTINGS.get(name, name)] = plain
        if stock and kind in _OPTIONAL:
            settings.setdefault(_OPTIONAL[kind], None)
        if kind == "instancenorm":  # it seldom keeps statistics, and then they are compared
            settings.pop("momentum", None)
        if kind == "dropout":
            settings.setdefault("mode", "upscale_in_train")  # Paddle has another
        if stock is None:
            is_stock = kind == "linear"
        else:
            is_stock = kind != "sequential" and "list" not in kind
        return Layer(
            type=f"{self.framework}.nn.{own.__name__}" if own is stock else own.__name__,
            kind=kind,
            is_stock=is_stock,
            settings=self.ops.translate(layer, settings),
        )

    def is_from_framework(self, definition: Any) -> bool:
        return str(definition.__module__).startswith(f"{self.framework}.")

    def assign(self, name: str, values: Array) -> None:
        """Overwrite a weight with `values`, which are in PyTorch's layout."""
        weight = self.weights[name]
        self.ops.overwrite(self.tensors[weight.owner], weight.oriented(values))
        for tied in self.weights.values():
            if tied.owner == weight.owner:
                tied.values = tied.oriented(self.ops.numpy(self.tensors[weight.owner]))

    def recording(self) -> Recording:
        ops = self.ops
        return Recording(self.layers, self.weights, ops.has_biased_variance, ops.setting_notes)

    def fingerprint(self) -> object:
        """Return a value that changes when anything draws from a global generator."""
        state: Any = np.random.get_state()
        return self.ops.random_state(), random.getstate(), state[1].tobytes(), state[2:]

    @contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        python, numpy = random.getstate(), np.random.get_state()
        try:
            with self.ops.keeping_random_state():
                yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)

    @contextmanager
    def borrowed(self, training: bool) -> Iterator[None]:
        """Set the module's mode and clear its gradients for the length of a block.

        Its mode, attributes, tensors and gradients are put back afterwards.
        """
        holders: list[Any] = [vars(layer) for layer in self.modules.values()]
        holders += [v for each in holders for v in each.values() if type(v) in _CONTAINERS]
        copies = [holder.copy() for holder in holders]
        held = (x for each in holders for x in (each.values() if isinstance(each, dict) else each))
        saved = {id(x) for x in self.tensors.values()}
        others = (x for x in held if isinstance(x, self.ops.tensor_type) and id(x) not in saved)
        values = [(x, self.ops.numpy(x)) for x in others]
        values += [(self.tensors[w.owner], w.oriented(w.values)) for w in self.weights.values()]
        grads = [(x, self.ops.take_grad(x)) for x in self.tensors.values()]
        was_training = self.module.training
        try:
            self._set_mode(training)
            with self.ops.enable_grad():
                yield
        finally:
            self._set_mode(was_training)
            for holder, copy in zip(holders, copies, strict=True):
                holder.clear()
                if isinstance(holder, list):
                    holder.extend(copy)
                else:
                    holder.update(copy)
            for x, before in values:
                now = self.ops.numpy(x)
                if not np.array_equal(now, before):
                    if now.shape != before.shape:  # as a quantizer's statistics grow
                        x.data = self.ops.tensor(before, x)
                    self.ops.overwrite(x, before)
            for x, grad in grads:
                self.ops.take_grad(x)
                if grad is not None:
                    x.grad = grad

    def _set_mode(self, training: bool) -> None:
        if self.module.training == training:
            return  # setting it again would thaw the layers that the user froze in eval mode
        if training:
            self.module.train()
        else:
            self.module.eval()


def _find_inspector(module: Any, role: str) -> tuple[str, Inspector]:
    plugins = [plugin for plugin in discover().backends.values() if plugin.inspector]
    for plugin in plugins:
        if plugin.inspector and sys.modules.get(plugin.framework):
            inspector: Inspector = plugin.inspector()
            if isinstance(module, inspector.module_type):
                return plugin.framework, inspector
    given = f"the class {module.__name__}" if isinstance(module, type) else type(module).__name__
    raise InputError(
        f"the {role} is {given}, not a module; give an instance of a module of "
        f"{' or '.join(plugin.framework for plugin in plugins)}"
    )


def _plain(value: Any) -> Any:
    """Return an attribute as a setting, or None if it is not one. A stride of [2, 2] becomes 2."""
    if isinstance(value, tuple | list) and value and all(type(item) is int for item in value):
        return value[0] if len(set(value)) == 1 else list(value)
    if getattr(value, "__name__", None) and callable(value):  # an activation function
        return value.__name__.strip("_")  # Paddle's GELU is called _gelu
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float | str) else None
