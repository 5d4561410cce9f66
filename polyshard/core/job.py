"""This process's place in a launch, read from the variables that launchers set."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from polyshard.core.errors import InputError

# Each framework holds its rendezvous on a port of its own, counted from MASTER_PORT.
PORTS = 4


@dataclass(frozen=True)
class Job:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host: str = "127.0.0.1"
    port: int = 0

    @classmethod
    def current(cls) -> Job:
        size = _integer("WORLD_SIZE", 1)
        if size == 1:
            return cls()
        for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
            if name not in os.environ:
                raise InputError(
                    f"WORLD_SIZE is {size} but {name} is not set; start the ranks with "
                    "`polyshard launch` or torchrun, or unset WORLD_SIZE"
                )
        rank = _integer("RANK", 0)
        return cls(
            rank=rank,
            size=size,
            local_rank=_integer("LOCAL_RANK", rank),
            local_size=_integer("LOCAL_WORLD_SIZE", size),
            host=os.environ["MASTER_ADDR"],
            port=_integer("MASTER_PORT", 0),
        )

    def variables(self) -> dict[str, str]:
        """The environment in which `current` returns this job."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            "MASTER_ADDR": self.host,
            "MASTER_PORT": str(self.port),
        }

    @property
    def threads(self) -> int:
        """This rank's share of the host's cores, unless OMP_NUM_THREADS gives a number."""
        share = max(1, cores() // self.local_size)
        outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip() or str(share)
        if not outermost.isdecimal() or int(outermost) == 0:
            raise InputError(f"OMP_NUM_THREADS is {outermost!r}; unset it, or set it to {share}")
        return int(outermost)


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def is_amd() -> bool:
    """Whether this is an AMD processor with AVX2, on which Intel's MKL picks slow kernels."""
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and {"AuthenticAMD", "avx2"} <= set(cpuinfo.read_text().split())


@contextmanager
def environment(**variables: str | None) -> Iterator[None]:
    """Set (or, with None, unset) variables that a framework reads once, then put them back."""

    def put(values: dict[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in variables}
    put(variables)
    try:
        yield
    finally:
        put(before)


def _integer(name: str, default: int) -> int:
    value = os.environ.get(name) or str(default)
    if not value.isdecimal():
        raise InputError(f"{name} is {value!r}; set it to a whole number, such as {default}")
    return int(value)
