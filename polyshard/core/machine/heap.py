"""Tuning glibc's heap, which holds a CPU's tensors. A heap that a user has tuned is left alone."""

import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

# The heap grows for blocks up to the last of these sizes. It is empty if the heap is not ours.
_limits: list[int] = []


def reuse_memory() -> None:
    """Keep freed memory in the heap, for the next tensors.

    By default glibc hands large freed blocks back to the kernel, and every new tensor then takes a
    page fault for each 4 KiB: several times the cost of an elementwise operation on it.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not (is_tuned or _limits):
        _limits.append(1 << 26)
        _libc().mallopt(_M_MMAP_THRESHOLD, _limits[-1])
        _libc().mallopt(_M_TRIM_THRESHOLD, 1 << 30)


@contextmanager
def without_growing() -> Iterator[None]:
    """Take large blocks that fit no hole in the heap from the kernel, and give them back later.

    This is for buckets, copies of the weights and the KV cache. Their sizes and lifetimes are
    unlike those of activations, so the holes that they would leave can be as large as they are.
    """
    if not _limits:
        yield
        return
    _limits.append(1 << 18)
    try:
        _libc().mallopt(_M_MMAP_THRESHOLD, _limits[-1])
        yield
    finally:
        _limits.pop()
        _libc().mallopt(_M_MMAP_THRESHOLD, _limits[-1])


def release() -> None:
    """Give the pages of the heap's holes back to the kernel."""
    if _limits:
        _libc().malloc_trim(0)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
