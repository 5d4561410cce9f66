"""Facts about this machine's processor and allocator, which the frameworks get wrong by default."""

from __future__ import annotations

import ctypes
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def cpu_has(*words: str) -> bool:
    """Such as "AuthenticAMD" or "avx2". False where the system does not say."""
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and set(words) <= set(cpuinfo.read_text().split())


def reuse_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and every new tensor then takes a page
    fault for each 4 KiB: several times the cost of an elementwise operation on it.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 26)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
