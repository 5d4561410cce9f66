"""Replaying a layer's PyTorch calls in decoding, without the Python that chose them.

Each matmul of a decoding step streams its weights through the processor's caches, so the Python
between two of them runs cold, and takes as long as they do. Steps of one batch size make the same
calls, except in what is marked `eager`, such as attention. That is called again as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import chain
from operator import is_, itemgetter
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode

from polyshard.core.backend import Tensor

_RECORDED_STEP = 3  # among the steps of one size. Recording costs as much as a few replays save.
# Functions that pass a value through the host. The next step may then make other calls.
_HOST = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "tensor"}
_CONSTANT = torch.nn.Parameter, torch.dtype, torch.device, int, float, str, slice, tuple, list
_active: ContextVar[_Recording | None] = ContextVar("recording", default=None)


class Replay:
    """A wrapper that replays a layer while it has only our own modules, and those have no hooks.

    Otherwise it calls the layer. A user's code may run between steps, so a recording is dropped
    once any parameter, submodule or other attribute in the layer has been replaced.
    """

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self._begin(None)

    def _begin(self, shape: Any) -> None:
        """Forget any recording, and note what the layer is made of now."""
        parts = list(self.layer.modules())
        tables = (each for m in parts for each in (vars(m), m._parameters, m._buffers, m._modules))
        self.views = [table.values() for table in tables]
        self.members = list(chain(*self.views))
        self.is_ours = all(map(_is_ours, parts))
        self.hooks = [modules._global_forward_hooks, modules._global_forward_pre_hooks]
        self.hooks += [each for m in parts for each in (m._forward_hooks, m._forward_pre_hooks)]
        self.shape = shape  # of the last input
        self.steps = 0  # with that shape
        self.recording: _Recording | None = None

    def _is_unchanged(self) -> bool:
        now = list(chain(*self.views))
        return len(now) == len(self.members) and all(map(is_, now, self.members))

    def __call__(self, x: Tensor, *others: Any) -> Tensor:
        if x.shape != self.shape or not self._is_unchanged():
            self._begin(x.shape)
        if not self.is_ours or any(self.hooks):
            return self.layer(x, *others)
        if self.recording:
            return self.recording.replay(x, *others)
        self.steps += 1
        if self.steps != _RECORDED_STEP:
            return self.layer(x, *others)
        recording = _Recording([x, *others])
        y = recording.run(self.layer, x, *others)
        self.recording = recording if recording.is_repeatable else None
        return y


def unrecorded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that a recording notes one call of it, and not the calls inside it."""
    recording = _active.get()
    return partial(recording.call, function) if recording else function


def _is_ours(module: Any) -> bool:
    is_changed = "forward" in vars(module) or module._compiled_call_impl is not None
    return type(module).__module__.startswith("polyshard.") and not is_changed


class _Recording(TorchFunctionMode):
    """A list of values, and the calls that each compute one of them from others."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.values: list[Any] = list(inputs)
        self.places: dict[int, int] = {}  # by id, of the values that change from step to step
        self.calls: list[tuple[int, Callable[..., Any], Callable[[list[Any]], Any]]] = []
        self.is_repeatable = True  # whether the next step is sure to make the same calls
        for place, value in enumerate(inputs):
            self._note(value, place)

    def run(self, layer: Any, *inputs: Any) -> Tensor:
        """Call the layer, and record its calls."""
        token = _active.set(self)
        try:
            with self:
                y = layer(*inputs)
        finally:
            _active.reset(token)
        self.result = self._place_of(y)
        for place in [*range(len(inputs)), *(place for place, _, _ in self.calls)]:
            self.values[place] = None
        return y

    def replay(self, *inputs: Any) -> Tensor:
        """Make the recorded calls on new inputs."""
        values = [*inputs, *self.values[len(inputs) :]]
        for place, function, arguments in self.calls:
            values[place] = function(*arguments(values))
        return values[self.result]

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if _active.get() is None:
            return function(*args, **kwargs or {})
        if getattr(function, "__name__", "") in _HOST:
            self.is_repeatable = False
        return self.call(function, *args, **kwargs or {})

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function`, and record that as one call."""
        token = _active.set(None)
        try:
            result = function(*args, **kwargs)
        finally:
            _active.reset(token)
        if result is None or _has_tensor(result):  # and not a shape or a type, which stays the same
            if _has_tensor(list(kwargs.values())):
                function = partial(_by_name, function, [*kwargs])
                args = (args, *kwargs.values())
            elif kwargs:
                function = partial(function, **kwargs)
            self._add(function, args, result)
        return result

    def _add(self, function: Callable[..., Any], args: Sequence[Any], result: Any) -> int:
        """Record a call, and return the place of its result in `values`."""
        places = [self._place_of(each) for each in args]
        getter: Callable[[list[Any]], Any]
        if len(places) > 1:
            getter = itemgetter(*places)
        else:  # with one index, itemgetter would return the value itself, and not a sequence
            first = places[0] if places else 0
            getter = itemgetter(slice(first, first + len(places)))
        place = len(self.values)
        self.calls.append((place, function, getter))
        self.values.append(result)
        self._note(result, place)
        return place

    def _note(self, value: Any, place: int) -> None:
        """Remember the place of `value`, and give each item of a sequence a place of its own."""
        if value is not None:
            self.places[id(value)] = place
        if isinstance(value, tuple | list):
            for i, item in enumerate(value):
                self._add(itemgetter(i), [value], item)

    def _place_of(self, value: Any) -> int:
        """Return the place of `value`. One that no recorded call made is stored as a constant."""
        if id(value) in self.places:
            return self.places[id(value)]
        if isinstance(value, tuple | list) and _has_tensor(value):
            return self._add(lambda *items: items, value, None)
        if value is not None and not isinstance(value, _CONSTANT):
            self.is_repeatable = False
        self.values.append(value)
        return len(self.values) - 1


def _has_tensor(value: Any) -> bool:
    return any(map(torch.is_tensor, value if isinstance(value, tuple | list) else [value]))


def _by_name(function: Callable[..., Any], names: Sequence[str], args: Any, *values: Any) -> Any:
    """Call `function` with `args`, and with `values` as the keywords that `names` gives."""
    return function(*args, **dict(zip(names, values, strict=True)))
