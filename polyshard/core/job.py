"""This process's place in a launch, read from the variables that launchers set."""

from __future__ import annotations

import errno
import fcntl
import logging
import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from polyshard.core.errors import InputError

# Each framework holds its rendezvous on a port of its own, counted from MASTER_PORT.
PORTS = 4
LOOPBACK = "127.0.0.1"
NCCL_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "=lo"}  # without "=", the name would be a prefix

_SIOCGIFADDR = 0x8915
_RESERVED_STEPS = 0xFFFFFFF0


@dataclass(frozen=True)
class Job:
    """One rank's place among all ranks and among its host's, and the address where they meet."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host: str = LOOPBACK
    port: int = 0
    timeout: float = 1800  # seconds that a rank waits for another
    # How many GPUs this rank must see, where that is not one for each of the host's ranks.
    least_gpus: int | None = field(default=None, compare=False)
    gpus_are_bound: bool = field(default=False, compare=False)  # to each task, by Slurm
    cpus: int | None = field(default=None, compare=False)  # that Slurm has given to this task
    # Whether no launcher has said how many ranks this host has, so that `local_size` is `size`.
    local_size_is_guessed: bool = field(default=False, compare=False)

    @classmethod
    def current(cls) -> Job:
        """Read the job from the variables of whichever launcher has started this process.

        That may be `polyshard launch`, torchrun, OneFlow's or Paddle's launcher, or Slurm's srun.
        """
        slurm = _from_slurm()
        if "WORLD_SIZE" in os.environ:
            given = dict(os.environ)
        else:
            given = _from_paddle() if "PADDLE_TRAINERS_NUM" in os.environ else slurm
        # A script may have copied only some of a task's variables to torchrun's names.
        if is_task := all(given.get(name) == slurm.get(name) for name in ("RANK", "WORLD_SIZE")):
            given = {k: v for k, v in slurm.items() if k.startswith("LOCAL_")} | given

        def integer(name: str, default: int) -> int:
            value = given.get(name) or str(default)
            if not value.isdecimal():
                raise InputError(
                    f"{name} is {value!r}; set it to a whole number, such as {default}"
                )
            return int(value)

        if (size := integer("WORLD_SIZE", 1)) == 1:
            return cls()
        for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
            if not given.get(name):
                raise InputError(
                    f"WORLD_SIZE is {size} but {name} is not set; start the ranks with "
                    "`polyshard launch` or torchrun, or unset WORLD_SIZE"
                )
        rank = integer("RANK", 0)
        local = integer("LOCAL_RANK", rank), integer("LOCAL_WORLD_SIZE", size)
        if not (rank < size and local[0] < local[1] <= size):
            raise InputError(
                f"this is rank {rank} of {size}, and {local[0]} of {local[1]} on its host; "
                "count RANK and LOCAL_RANK from 0, below WORLD_SIZE and LOCAL_WORLD_SIZE"
            )
        if not 0 < (port := integer("MASTER_PORT", 0)) <= 2**16 - PORTS:
            raise InputError(f"MASTER_PORT is {port}; use one such as 29500")
        least_gpus = None if given.get("LOCAL_WORLD_SIZE") else local[0] + 1
        are_bound = is_task and _slurm_binds_gpus()
        names_loopback = re.fullmatch(r"localhost|127(\.\d+){3}", given["MASTER_ADDR"])
        return cls(
            rank,
            size,
            *local,
            host=given["MASTER_ADDR"],
            port=port,
            least_gpus=1 if are_bound else least_gpus,
            gpus_are_bound=are_bound,
            cpus=_slurm_cpus(tasks=local[1]) if is_task else None,
            local_size_is_guessed=not (given.get("LOCAL_WORLD_SIZE") or names_loopback),
        )

    @property
    def is_surely_on_one_host(self) -> bool:
        """Whether the launcher has said that every rank is on this host."""
        return self.local_size == self.size and not self.local_size_is_guessed

    @property
    def is_on_loopback(self) -> bool:
        """Whether all ranks are on this host, and so talk over its loopback interface alone."""
        return self.local_size == self.size and self.own_address().startswith("127.")

    @property
    def meeting_host(self) -> str:
        """The address at which the ranks meet: on one host loopback, whatever MASTER_ADDR is."""
        return LOOPBACK if self.is_on_loopback else self.host

    def own_address(self) -> str:
        """Return the address from which this host reaches the first."""
        if self.is_surely_on_one_host:
            return LOOPBACK
        try:
            with socket.socket(type=socket.SOCK_DGRAM) as probe:
                probe.connect((self.host, self.port))  # which picks a route, and sends nothing
                return str(probe.getsockname()[0])
        except OSError as error:
            raise InputError(
                f"the first host, {self.host}, cannot be reached ({error.strerror}); "
                "set MASTER_ADDR to its IPv4 address"
            ) from None

    def check_port(self, port: int) -> None:
        """Refuse, on rank 0, a port at which a framework could not listen for the other ranks."""
        try:
            if self.rank == 0:
                # It must not listen, or a rank that is ahead would connect to it and be cut off.
                with socket.socket() as probe:
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
                    probe.bind((self.own_address(), port))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                raise InputError(
                    f"the ranks cannot meet at port {port} ({os.strerror(error.errno)}); end the "
                    f"job that has it, or set MASTER_PORT to the first of {PORTS} free ports"
                ) from None

    @property
    def group_timeout(self) -> float:
        """A framework's own time-out, in seconds. It lets a trainer's clearer error come first."""
        return self.timeout + 60

    def choose_interfaces(self) -> None:
        """Tell gloo, and on one host NCCL, where to listen, before a framework joins the job.

        Gloo would take whichever interface the host's name resolves to, and NCCL avoids loopback.
        """
        address = self.own_address()
        if self.is_on_loopback:
            # Clusters set these for every job, and one that is on one host needs no network.
            os.environ.update(self.gloo_variables() | NCCL_ON_LOOPBACK)
            return
        if self.local_size_is_guessed and self.rank == 0:
            logging.getLogger("polyshard").warning(
                "LOCAL_WORLD_SIZE is not set, so the ranks listen on the network; if they are all "
                "on this host, set it to %d, and otherwise to the number on each host",
                self.size,
            )
        if sys.platform == "linux" and not address.startswith("127."):
            for _, name in socket.if_nameindex():
                with suppress(OSError), socket.socket() as probe:
                    found = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(256, b"\0"))
                    if socket.inet_ntoa(found[20:24]) == address:
                        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)

    def gloo_variables(self) -> dict[str, str]:
        """Return the variables that keep a new gloo group on loopback, if the job is there."""
        if not self.is_on_loopback:
            return {}
        return {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

    def variables(self) -> dict[str, str]:
        """Return the environment in which `current` returns this job."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            "MASTER_ADDR": self.host,
            "MASTER_PORT": str(self.port),
        }

    @property
    def own_cores(self) -> int:
        """This rank's share of the host's cores. A set that srun has bound is not divided again."""
        return min(cores(), self.cpus) if self.cpus else max(1, cores() // self.local_size)

    @property
    def threads(self) -> int:
        """The framework's threads: one for each own core, unless OMP_NUM_THREADS gives a number."""
        share = self.own_cores
        outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip() or str(share)
        if not outermost.isdecimal() or int(outermost) == 0:
            raise InputError(f"OMP_NUM_THREADS is {outermost!r}; unset it, or set it to {share}")
        return int(outermost)


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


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


def _from_paddle() -> dict[str, str]:
    given = os.environ.get
    first = given("PADDLE_MASTER") or given("PADDLE_TRAINER_ENDPOINTS", "").partition(",")[0]
    return {
        "WORLD_SIZE": given("PADDLE_TRAINERS_NUM", ""),
        "RANK": given("PADDLE_TRAINER_ID", ""),
        "LOCAL_RANK": given("PADDLE_LOCAL_RANK", ""),
        "LOCAL_WORLD_SIZE": given("PADDLE_LOCAL_SIZE", ""),
        "MASTER_ADDR": first.rpartition(":")[0],
        "MASTER_PORT": first.rpartition(":")[2],
    }


def _from_slurm() -> dict[str, str]:
    def given(name: str) -> str:
        return os.environ.get(f"SLURM_STEP_{name}") or os.environ.get(f"SLURM_{name}", "")

    # A batch script and salloc's shell are told of the tasks too, and are not among them. The
    # first has no step, and the second one with a reserved number.
    if not (given("PROCID") and given("ID").isdecimal() and int(given("ID")) < _RESERVED_STEPS):
        return {}
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", given("TASKS_PER_NODE"))  # such as 8(x3),4
    per_host = [tasks for tasks, hosts in runs for _ in range(int(hosts or 1))]
    first = re.sub(r"\[(\d+)[^]]*]", r"\1", given("NODELIST")).partition(",")[0]  # n[01-04],m
    port = 20000 + (int(given("JOB_ID") or 0) * 7 + int(given("ID"))) * PORTS % 12000
    return {
        "WORLD_SIZE": given("NUM_TASKS") or given("NTASKS"),
        "RANK": given("PROCID"),
        "LOCAL_RANK": given("LOCALID"),
        "LOCAL_WORLD_SIZE": per_host[int(given("NODEID") or 0)] if per_host else "",
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", first),
        "MASTER_PORT": os.environ.get("MASTER_PORT", str(port)),
    }


def _slurm_binds_gpus() -> bool:
    """Whether each task sees only GPUs of its own, as under `srun --gpus-per-task=1`."""
    names = ("SLURM_TRES_PER_TASK", "SLURM_TRES_BIND", "SLURMD_TRES_BIND")  # 22.05 sets the last
    resources = (os.environ.get(name, "") for name in names)
    return "SLURM_GPUS_PER_TASK" in os.environ or any("gpu" in text for text in resources)


def _slurm_cpus(tasks: int) -> int | None:
    """Return the number of CPUs for each of this host's `tasks`, if Slurm states it."""
    for name, sharers in (("SLURM_CPUS_PER_TASK", 1), ("SLURM_CPUS_ON_NODE", tasks)):
        if (count := os.environ.get(name, "")).isdecimal():
            return max(1, int(count) // sharers)
    return None
