"""glibc's heap, which holds a CPU's tensors. A user who has tuned it is left alone."""

import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT, _PASSING = 1 << 26, 1 << 18  # bytes, up to which the heap grows for a block

_libc: ctypes.CDLL | None = None  # once the heap is ours to tune


@functools.cache
def reuse_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and every new tensor then takes a page
    fault for each 4 KiB: several times the cost of an elementwise operation on it.
    """
    global _libc
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        _libc = ctypes.CDLL(None)
        _libc.mallopt(_M_MMAP_THRESHOLD, _KEPT)
        _libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


@contextmanager
def without_growing() -> Iterator[None]:
    """Inside it, a large block that fits no hole comes from the kernel, and later goes back.

    This is for buckets and copies of the weights. Their sizes and lifetimes are unlike those of
    activations, so the holes that they would leave add up to more than ZeRO saves.
    """
    if _libc:
        _libc.mallopt(_M_MMAP_THRESHOLD, _PASSING)
    try:
        yield
    finally:
        if _libc:
            _libc.mallopt(_M_MMAP_THRESHOLD, _KEPT)
