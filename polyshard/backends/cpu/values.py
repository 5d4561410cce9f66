"""The stand-ins for tensors while a step is recorded, and the buffers in which they live."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, ClassVar, NoReturn
from weakref import WeakSet

import numpy as np

from polyshard.core.backend import Array, Shape, Tensor
from polyshard.core.errors import Uncapturable

_ALIGNMENT = 64  # bytes, of a cache line


class Buffers:
    """The memory of steps. Reusing that of dead values keeps the activations in the cache.

    It holds nothing from one replay to the next, so all replays share it, and take turns.
    """

    _shared: ClassVar[WeakSet[Buffers]] = WeakSet()  # one, for as long as a replay lives

    def __init__(self) -> None:
        self.free: dict[int, list[Array]] = defaultdict(list)  # by size
        self.in_use = threading.Lock()

    @classmethod
    def shared(cls) -> Buffers:
        cls._shared.add(buffers := next(iter(cls._shared), None) or cls())
        return buffers

    def lease(self, shape: Sequence[int], dtype: np.dtype[Any]) -> tuple[Array, _Lease]:
        """Return a dense array, and an object during whose life no other array overlaps it."""
        needed = prod(shape) * dtype.itemsize
        size = 1 << max(needed - 1, _ALIGNMENT).bit_length()
        if self.free[size]:
            buffer = self.free[size].pop()
        else:
            buffer = np.empty(size + _ALIGNMENT, np.uint8)
            buffer = buffer[-buffer.ctypes.data % _ALIGNMENT :]
        return np.ndarray(shape, dtype, buffer), _Lease(buffer, self.free[size])


class _Lease:
    def __init__(self, buffer: Array, free: list[Array]) -> None:
        self.buffer, self.free = buffer, free

    def __del__(self) -> None:
        self.free.append(self.buffer)


def _operator(function: Callable[..., Array], *, reflected: bool = False) -> Any:
    def method(self: Value, *other: Any) -> Value:
        operands = (*other, self) if reflected else (self, *other)
        result: Value = self.recorder.operate(function, *operands)
        return result

    return method


def _operators(function: Callable[..., Array]) -> tuple[Any, Any]:
    return _operator(function), _operator(function, reflected=True)


class Value:
    """A tensor that has a place in memory, and gets its numbers only in a replay.

    `owner` keeps that place for it and for its views. `tensor` is the framework's own, for a value
    that is the whole of one.
    """

    __array_ufunc__ = None  # so that a NumPy number leaves its operator to this class

    def __init__(self, recorder: Any, array: Array, owner: object, tensor: Tensor = None) -> None:
        self.recorder, self.array, self.owner, self.tensor = recorder, array, owner, tensor

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def dtype(self) -> Any:
        return self.recorder.example(self.array.dtype).dtype

    @property
    def device(self) -> Any:
        return self.recorder.example(self.array.dtype).device

    def view(self, array: Array) -> Value:
        """Return the value that `array`, a view of this one's memory, holds."""
        return Value(self.recorder, array, self.owner)

    def reshape(self, shape: Sequence[int]) -> Value:
        reshaped = self.array.reshape(shape)
        if reshaped.size and not np.may_share_memory(reshaped, self.array):
            dense: Value = self.recorder.dense(self)
            return dense.reshape(shape)
        return self.view(reshaped)

    def __getitem__(self, index: Any) -> Value:
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part is None or part is ... or isinstance(part, int | slice) for part in parts):
            raise Uncapturable("it indexes a tensor by more than numbers and slices")
        return self.view(self.array[parts if ... in parts else (*parts, ...)])

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Value]:
        return (self[i] for i in range(len(self)))

    def _read(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise Uncapturable("it reads a tensor's values on the host")

    __bool__ = __int__ = __float__ = __index__ = __array__ = _read

    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.true_divide)
    __floordiv__, __rfloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__ = _operators(np.mod)
    __pow__, __rpow__ = _operators(np.power)
    __neg__ = _operator(np.negative)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __hash__ = object.__hash__
