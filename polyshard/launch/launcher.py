"""Start local ranks, and end them all as soon as one fails."""

from __future__ import annotations

import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeAlias

from polyshard.console import WARNED
from polyshard.core.errors import InputError, RunError
from polyshard.core.job import PORTS, Job, cores, environment
from polyshard.core.parallel.layout import Layout
from polyshard.launch.failure import Stopped
from polyshard.launch.supervisor import StopRequest
from polyshard.settings import Settings

Process: TypeAlias = "subprocess.Popen[bytes]"

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5  # between SIGTERM and SIGKILL


def launch(
    program: Sequence[str],
    ranks: int,
    saves: bool = False,
    python: str = sys.executable,
    *,
    reads_input: bool = False,
    wait: Callable[[float], None] = time.sleep,
) -> None:
    """Run `program`, which is SCRIPT [ARG ...] or -m MODULE [ARG ...], once for each rank.

    If it `saves` when told to stop, it is given the time to. If it `reads_input`, rank 0 gets this
    process's. `wait` is called between two looks at the ranks, with the most seconds to take.
    """
    if ranks > max(16, 4 * cores()):  # a few may share a core, if slowly
        refuse_excess(f"{ranks} ranks need a core each, and this host has {cores()}")
    port, processes = _free_ports(), []
    with tempfile.TemporaryDirectory(prefix="polyshard-") as folder, StopRequest() as stop:
        reports = [Path(folder) / f"{rank}.json" for rank in range(ranks)]
        try:
            for rank, report in enumerate(reports):
                job = Job(rank, ranks, rank, ranks, port=port)
                processes.append(_start(python, program, job, report, reads_input and rank == 0))
            _watch(processes, reports, stop, saves, wait)
        finally:
            _end(processes, 0 if saves else _GRACE_SECONDS)


def refuse_excess(need: str) -> None:
    """Refuse a job that is too large for this host, unless the user insists."""
    if os.environ.get("POLYSHARD_OVERCOMMIT") != "1":
        raise InputError(
            f"{need}; make the job smaller, see what fits with `polyshard plan`, or set "
            "POLYSHARD_OVERCOMMIT=1 to try all the same"
        )


def is_rank(layout: Layout) -> bool:
    """Whether this process is itself a rank of a job with that layout, or must launch one."""
    job = Job.current()
    if job.size > 1:
        layout.check(job)
    return job.size == layout.size


def launch_module(module: str, settings: Settings, layout: Layout, **options: Any) -> None:
    """Run `module` on every rank, with one argument: a JSON file of `settings`.

    The `options` are those of `launch`.
    """
    with tempfile.NamedTemporaryFile(prefix="polyshard-", suffix=".json", buffering=0) as file:
        file.write(settings.model_dump_json(exclude_unset=True).encode())
        with environment(**{WARNED: "1"}):
            launch(["-m", module, file.name], layout.size, **options)


def _start(python: str, program: Sequence[str], job: Job, report: Path, reads: bool) -> Process:
    defaults = {
        "OMP_NUM_THREADS": str(job.threads),
        "PYTHONUNBUFFERED": "1",  # or a rank that is ended loses what it printed
    }
    command = [python, "-m", "polyshard.launch.rank", str(report), str(os.getpid()), *program]
    # In a session of its own a rank does not see Ctrl-C, and its children can be ended with it.
    return subprocess.Popen(
        command,
        env=defaults | dict(os.environ) | job.variables(),
        stdin=None if reads else subprocess.DEVNULL,
        start_new_session=True,
    )


def _watch(
    processes: Sequence[Process],
    reports: Sequence[Path],
    stop: StopRequest,
    saves: bool,
    wait: Callable[[float], None],
) -> None:
    """Return when all ranks have succeeded, or raise the error that came first.

    A rank that raises writes a report and stays alive, so it causes no errors in its peers. Only
    a death does. If a rank has died, then, that is the cause of whatever the others report.
    """
    passed_on = False
    while any([process.poll() != 0 for process in processes]):  # noqa: C419  (poll every one)
        if stop.signal and (not saves or _was_ended_by(stop, processes)):
            raise Stopped(stop.signal)  # with nothing to save, as before a run's first step
        if stop.signal and not passed_on:
            passed_on = True
            _signal(processes, signal.SIGTERM)
        reported = any(report.exists() for report in reports)
        if reported:
            time.sleep(4 * _POLL_SECONDS)
        else:
            wait(_POLL_SECONDS)
        # A peer's death makes OneFlow abort, so an abort is the last suspect.
        dead = [
            (p.returncode == -signal.SIGABRT, rank) for rank, p in enumerate(processes) if p.poll()
        ]
        if dead and not _was_ended_by(stop, processes):
            rank = min(dead)[1]
            raise RunError(f"rank {rank} {_how_it_ended(processes[rank].returncode)}")
        if reported:
            errors = (json.loads(report.read_text()) for report in reports if report.exists())
            first = min(errors, key=lambda error: error["time"])
            if not first["message"]:
                raise Stopped(stop.signal or first["status"] - 128)
            raise (InputError if first["status"] == 2 else RunError)(first["message"])


def _was_ended_by(stop: StopRequest, processes: Sequence[Process]) -> bool:
    """Whether the request to stop has ended a rank that was not yet, or no longer, handling it.

    A rank gets SIGTERM from us, and the signal itself if that went to every process, as Slurm's do.
    """
    statuses = (-signal.SIGTERM, -stop.signal)
    return bool(stop.signal) and any(process.returncode in statuses for process in processes)


def _how_it_ended(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    hint = "; the system may be out of memory" if -status == signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"


def _end(processes: Sequence[Process], grace: float) -> None:
    deadline = time.monotonic() + grace
    try:
        # Stopped first, no rank lives to see another's connection close and complain of it.
        _signal(processes, signal.SIGSTOP)
        for number in (signal.SIGTERM, signal.SIGCONT) if grace else ():
            _signal(processes, number)
        while time.monotonic() < deadline and any(p.poll() is None for p in processes):
            time.sleep(_POLL_SECONDS)
    finally:
        _signal(processes, signal.SIGKILL)
        for process in processes:
            process.wait()


def _signal(processes: Sequence[Process], number: int) -> None:
    for process in processes:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)


def _free_ports() -> int:
    """The first of `PORTS` free ones, below those that the kernel hands to outgoing connections."""
    for first in random.SystemRandom().sample(range(20000, 32000, PORTS), 100):
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + PORTS):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise RunError("found no free ports between 20000 and 32000")
