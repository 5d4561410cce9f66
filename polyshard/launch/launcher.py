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
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

from polyshard.console import WARNED
from polyshard.core.errors import InputError, RunError
from polyshard.core.job import PORTS, Job, cores, environment
from polyshard.core.parallel.layout import Layout
from polyshard.launch.callback import answering, call_launcher
from polyshard.launch.failure import Stopped
from polyshard.launch.rank_guards import StopRequest
from polyshard.launch.task import read_result, write_task

Process: TypeAlias = "subprocess.Popen[bytes]"
Result = TypeVar("Result")

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5  # between SIGTERM and SIGKILL


def run_on_ranks(
    function: Callable[..., Result],
    *arguments: Any,
    ranks: int,
    callback: Callable[[Any], Any] | None = None,
    saves: bool = False,
    reads_input: bool = False,
    shows_warnings: bool = False,
    python: str = sys.executable,
) -> Result:
    """Call `function(*arguments)` on new local ranks, and return rank 0's result.

    The function and its arguments may be defined in a script or a notebook. The result must suit
    plain `pickle`. Another `python` does not see this one's `sys.path`, and if its version differs,
    it can be sent only what it can import.

    If there is a `callback`, `function` also gets a keyword argument of that name, through which
    rank 0 calls it in this process. The callback takes and returns one value that JSON can hold.

    Unless `shows_warnings` is set, `warn_once` is silent on the ranks, because the caller has
    already read the same inputs and warned. `saves` and `reads_input` are as in `launch`.
    """
    with ExitStack() as stack:
        # Only this user can enter the folder, so nobody else can read or replace the pickles.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="polyshard-")))
        call = partial(function, *arguments)
        wait: Callable[[float], None] = time.sleep
        if callback is not None:
            call = partial(call, callback=partial(call_launcher, folder))
            wait = stack.enter_context(answering(folder, callback))
        write_task(folder, call, import_path=sys.path if python == sys.executable else [])
        if not shows_warnings:
            stack.enter_context(environment(**{WARNED: "1"}))
        program = ["--task", str(folder)]
        launch(program, ranks, saves=saves, reads_input=reads_input, python=python, wait=wait)
        return cast(Result, read_result(folder))


def launch(
    program: Sequence[str],
    ranks: int,
    *,
    saves: bool = False,
    reads_input: bool = False,
    python: str = sys.executable,
    wait: Callable[[float], None] = time.sleep,
) -> None:
    """Run `program`, which is SCRIPT [ARG ...] or --task FOLDER, once for each rank.

    A program that `saves` when it is told to stop is given the time to do so. With `reads_input`,
    rank 0 gets this process's standard input. `wait` is called between two polls of the ranks,
    with the most seconds that it may take.
    """
    if ranks > max(16, 4 * cores()):  # a few may share a core, if slowly
        refuse_excess(f"{ranks} ranks need a core each, and this host has {cores()}")
    port = _free_ports()
    processes: list[Process] = []
    with tempfile.TemporaryDirectory(prefix="polyshard-") as folder, StopRequest() as stop:
        reports = [Path(folder) / f"{rank}.json" for rank in range(ranks)]
        try:
            for rank, report in enumerate(reports):
                job = Job(rank, ranks, rank, ranks, port=port)
                has_input = reads_input and rank == 0
                processes.append(_start(python, program, job, report, has_input=has_input))
            _watch(processes, reports, stop, saves=saves, wait=wait)
        finally:
            _end(processes, grace_seconds=0 if saves else _GRACE_SECONDS)


def refuse_excess(need: str) -> None:
    """Refuse a job that is too large for this host, unless the user insists."""
    if os.environ.get("POLYSHARD_OVERCOMMIT") != "1":
        raise InputError(
            f"{need}; make the job smaller, see what fits with `polyshard plan`, or set "
            "POLYSHARD_OVERCOMMIT=1 to try all the same"
        )


def is_rank(layout: Layout) -> bool:
    """Return whether this process is a rank of a job with `layout`. If not, it must launch one."""
    job = Job.current()
    if job.size > 1:
        layout.check(job)
    return job.size == layout.size


def _start(
    python: str, program: Sequence[str], job: Job, report: Path, *, has_input: bool
) -> Process:
    defaults = {
        "OMP_NUM_THREADS": str(job.threads),
        "PYTHONUNBUFFERED": "1",  # or a rank that is ended loses what it printed
    }
    command = [python, "-m", "polyshard.launch.rank", str(report), str(os.getpid()), *program]
    # In a session of its own a rank does not see Ctrl-C, and its children can be ended with it.
    return subprocess.Popen(
        command,
        env=defaults | dict(os.environ) | job.variables(),
        stdin=None if has_input else subprocess.DEVNULL,
        start_new_session=True,
    )


def _watch(
    processes: Sequence[Process],
    reports: Sequence[Path],
    stop: StopRequest,
    *,
    saves: bool,
    wait: Callable[[float], None],
) -> None:
    """Return when all ranks have succeeded, or raise the error that came first.

    A rank that raises writes a report and stays alive, so it causes no errors in its peers. Only
    a death does. If a rank has died, then, that is the cause of whatever the others report.
    """
    has_forwarded_stop = False
    while any([process.poll() != 0 for process in processes]):  # noqa: C419  (poll every one)
        if stop.signal and (not saves or _was_ended_by(stop, processes)):
            raise Stopped(stop.signal)  # nothing needs saving, as before a run's first step
        if stop.signal and not has_forwarded_stop:
            has_forwarded_stop = True
            for process in processes:  # and not its children, which its last step may need
                process.terminate()
        reported = any(report.exists() for report in reports)
        if reported:
            time.sleep(4 * _POLL_SECONDS)
        else:
            wait(_POLL_SECONDS)
        dead = [rank for rank, process in enumerate(processes) if process.poll()]
        if dead and not _was_ended_by(stop, processes):
            # A peer's death makes OneFlow abort, so an abort is the last suspect.
            rank = min(dead, key=lambda rank: processes[rank].returncode == -signal.SIGABRT)
            raise RunError(f"rank {rank} {_how_it_ended(processes[rank].returncode)}")
        if reported:
            errors = (json.loads(report.read_text()) for report in reports if report.exists())
            first = min(errors, key=lambda error: error["time"])
            if not first["message"]:
                raise Stopped(stop.signal or first["status"] - 128)
            if first["status"] == 2:
                raise InputError(first["message"])
            raise RunError(first["message"])


def _was_ended_by(stop: StopRequest, processes: Sequence[Process]) -> bool:
    """Return whether the stop request killed a rank that was not yet, or no longer, handling it.

    A rank gets SIGTERM from us, and the signal itself if that went to every process, as Slurm's do.
    """
    statuses = (-signal.SIGTERM, -stop.signal)
    return bool(stop.signal) and any(process.returncode in statuses for process in processes)


def _how_it_ended(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    hint = "; the system may be out of memory" if -status == signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"


def _end(processes: Sequence[Process], grace_seconds: float) -> None:
    """End all ranks: by SIGTERM if there is a grace period, and then by SIGKILL."""
    deadline = time.monotonic() + grace_seconds
    try:
        # Suspend them all first, so that none sees another's connection close and complains.
        _signal(processes, signal.SIGSTOP)
        if grace_seconds:
            _signal(processes, signal.SIGTERM)
            _signal(processes, signal.SIGCONT)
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
    """Return the first of `PORTS` consecutive free ports, below the kernel's ephemeral range."""
    for first in random.SystemRandom().sample(range(20000, 32000, PORTS), 100):
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + PORTS):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise RunError("found no free ports between 20000 and 32000")
