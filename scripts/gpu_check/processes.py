"""One step's processes: starting them, asking how far they are, and ending every one."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpu_check import ROOT
from gpu_check.progress import STACK_SIGNAL, VARIABLE, Progress
from gpu_check.steps import Step

PASSED, FAILED, TIMED_OUT, INTERRUPTED = "passed", "FAILED", "TIMED OUT", "INTERRUPTED"
NOT_RUN, RUNNING = "NOT RUN", "running"
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Outcome:
    """A step's verdict so far, with its time, its output and its tests' progress."""

    step: str
    verdict: str
    seconds: float = 0.0
    output: str = ""
    progress: Progress = field(default_factory=Progress)


class StartedStep:
    """A step's process, which has `limit` seconds and writes its output and log to `folder`."""

    def __init__(
        self, step: Step, limit: float, folder: Path, variables: Mapping[str, str]
    ) -> None:
        self.step = step
        self.start = time.monotonic()
        self.deadline = self.start + limit
        self.output = folder / f"{step.name}.txt"
        self.log = folder / f"{step.name}.jsonl"
        command = [sys.executable, "-u", *step.arguments]
        if step.is_pytest:
            command.append(f"--basetemp={folder / step.name}")
        with self.output.open("ab") as output:
            self.process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**variables, "POLYSHARD_DEVICE": step.device, VARIABLE: str(self.log)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=_die_with_parent,
            )

    def verdict(self) -> str:
        status = self.process.poll()
        if status is not None:
            return FAILED if status else PASSED
        return TIMED_OUT if time.monotonic() > self.deadline else RUNNING

    def outcome(self, verdict: str) -> Outcome:
        output = self.output.read_text(errors="replace")
        status = self.process.returncode
        if verdict == FAILED and status < 0:
            output += f"\nIt was ended by signal {-status} ({signal.strsignal(-status)})."
        seconds = time.monotonic() - self.start
        return Outcome(self.step.name, verdict, seconds, output, Progress.read(self.log))

    def ask_for_stack(self) -> None:
        self.process.send_signal(STACK_SIGNAL)  # which does nothing to a process that has ended

    def end(self, verdict: str) -> Outcome:
        """Kill the step and all of its descendants, and return its outcome.

        Call `ask_for_stack` first. A process that is stuck outside Python still answers that.
        """
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0.5)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        deadline = time.monotonic() + 5  # a process inside the GPU's driver may be slow to die
        while time.monotonic() < deadline:
            left = self._descendants()
            if not left and self.process.poll() is not None:
                break
            for pid in left:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)
        return self.outcome(verdict)

    def _descendants(self) -> list[int]:
        """Return the processes that have inherited this step's variable, on Linux.

        Ranks start sessions of their own, and orphans lose their parent, but the variable stays.
        """
        mark = os.fsencode(f"{VARIABLE}={self.log}\0")
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if mark in (folder / "environ").read_bytes():
                    found.append(int(folder.name))
        return found


def _die_with_parent() -> None:
    """Have this process killed with its parent, so that a killed `make gpu` frees the GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
