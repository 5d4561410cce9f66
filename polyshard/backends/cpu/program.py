"""Lists of calls of the C kernels, which run without Python between them."""

from __future__ import annotations

import ctypes
import errno
from collections.abc import Iterable, Sequence
from ctypes import c_double, c_long, c_void_p
from typing import NamedTuple

import ml_dtypes
import numpy as np

from polyshard.backends.cpu import build
from polyshard.core.tensors import Array

FLOATS = [np.dtype(t) for t in (np.float32, ml_dtypes.bfloat16, np.float16)]  # as in c/vectors.h
AXES = 4
_SCRATCH = 1  # stands for the address of a program's scratch memory


class View(ctypes.Structure):
    """The address, type, shape and strides of an array, as in c/launch.h."""

    _fields_ = (
        ("data", c_void_p),
        ("type", c_long),
        ("itemsize", c_long),
        ("shape", c_long * AXES),
        ("stride", c_long * AXES),
    )

    @classmethod
    def of(cls, x: Array) -> View:
        added = AXES - x.ndim
        kind = FLOATS.index(x.dtype) if x.dtype in FLOATS else -1
        shape, strides = (1,) * added + x.shape, (0,) * added + x.strides
        return cls(x.ctypes.data, kind, x.itemsize, shape, strides)

    @classmethod
    def of_scratch(cls, a: int, b: int, c: int, d: int) -> View:
        """Return a view of fp32 memory that the program lends to one launch at a time."""
        return cls(_SCRATCH, 0, 4, (a, b, c, d), (4 * b * c * d, 4 * c * d, 4 * d, 4))


class Call(NamedTuple):
    """A C function with its operands. Threads share the `items` of its work."""

    kernel: str
    items: int
    nanoseconds: int  # a rough guess, which decides how many threads are worth their cost
    views: Sequence[View]
    numbers: Sequence[float]


Launch = tuple[Call, ...]
"""The calls that make one operation. They hold addresses, and keep no array alive."""


class _Call(ctypes.Structure):
    _fields_ = (
        ("kernel", c_void_p),
        ("items", c_long),
        ("nanoseconds", c_long),
        ("numbers", c_double * 3),
        ("views", View * 12),
    )


class Program:
    """Launches that run in order. The caller keeps their arrays alive and in place."""

    def __init__(self, launches: Iterable[Launch]) -> None:
        self._library = build.library()
        calls = [call for launch in launches for call in launch if call.items]
        self._calls = (_Call * len(calls))()
        for packed, call in zip(self._calls, calls, strict=True):
            packed.kernel = ctypes.cast(getattr(self._library, call.kernel), c_void_p)
            packed.items, packed.nanoseconds = call.items, call.nanoseconds
            packed.numbers, packed.views = tuple(call.numbers), tuple(call.views)
        lent = [view for call in self._calls for view in call.views if view.data == _SCRATCH]
        size = max((view.shape[0] * view.stride[0] for view in lent), default=0)
        self._scratch = np.empty(size, np.uint8)
        for view in lent:
            view.data = self._scratch.ctypes.data

    def run(self, threads: int) -> None:
        """Run the launches. An index out of range stops them, and raises IndexError."""
        count = c_long(len(self._calls))
        failure = self._library.run_calls(self._calls, count, c_long(threads), build.parallel())
        if failure == errno.ENOMEM:
            raise MemoryError("a C kernel could not allocate its workspace")
        if failure:
            raise IndexError("a kernel was given a row, a page or a count that is out of range")
