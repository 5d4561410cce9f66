"""Two guards around a rank's loop: a watchdog that ends a stall, and a handler of stop signals."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack
from typing import Any

from polyshard.core.job import Job
from polyshard.launch import failure

_START_SECONDS = 120  # the least that ranks get to import their framework and meet
_SIGACTION_BYTES = 256  # more than C's `struct sigaction` takes on Linux or macOS

# Slurm's `--signal=USR1` warns of a time limit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


class Watchdog(ExitStack):
    """A context manager that ends this rank if it goes `job.timeout` seconds without a `beat`.

    A job of one rank has no peer to wait for, and is never ended.
    """

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.closed = threading.Event()
        self.callback(self.closed.set)
        self.callback(faulthandler.cancel_dump_traceback_later)
        self.beat("starting", at_least=_START_SECONDS)
        if job.size > 1:
            threading.Thread(target=self._watch, daemon=True).start()

    def beat(self, doing: str, at_least: float = 0) -> None:
        """Restart the timer for the longer of `job.timeout` and `at_least` seconds.

        The message of a time-out says what the rank was `doing`.
        """
        seconds = max(self.job.timeout, at_least)
        self.state = doing, seconds, time.monotonic() + seconds
        # `_watch` cannot run if a framework waits while it holds the GIL, but faulthandler can.
        if self.job.size > 1 and sys.__stderr__:
            faulthandler.dump_traceback_later(seconds + 10, exit=True, file=sys.__stderr__)

    def _watch(self) -> None:
        while not self.closed.wait(0.2):
            doing, seconds, deadline = self.state
            if time.monotonic() > deadline:
                failure.leave(
                    f"rank {self.job.rank} timed out after {seconds:g} s of {doing}: a rank or a "
                    "link has stopped answering; run again to resume, with a larger "
                    "parallel.timeout if the work is merely slow",
                    status=1,
                )


class StopRequest(ExitStack):
    """A context manager that keeps the first stop signal in `signal`, for the loop to poll.

    That is 0 until one arrives, and always off the main thread. A Ctrl-C after it stops at once. On
    exit the program's own handlers are put back. A SIGUSR1 is then raised again for the program's
    Python handler, if it has one, so that a job is requeued only once its run is saved.
    """

    def __init__(self) -> None:
        super().__init__()
        self.signal = 0
        self.had_sigusr1 = False
        if threading.current_thread() is threading.main_thread():
            self.callback(self._pass_on_sigusr1)
            for number in STOP_SIGNALS:
                is_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not is_nohup:
                    self._take_over(number)

    def _handle(self, number: int, frame: Any = None) -> None:
        """Remember a stop signal, or raise `Stopped` at a Ctrl-C that follows one."""
        if self.signal and number == signal.SIGINT:
            raise failure.Stopped(number)
        self.signal = self.signal or number
        self.had_sigusr1 |= number == signal.SIGUSR1

    def _take_over(self, number: int) -> None:
        """Install our handler for the signal, and restore the previous one on exit."""
        if number == signal.SIGUSR1:
            # `signal.signal` does not return a handler that is set in C, as faulthandler's is.
            sigaction = ctypes.CDLL(None).sigaction
            action = ctypes.create_string_buffer(_SIGACTION_BYTES)
            if sigaction(number, None, action) == 0:
                self.callback(sigaction, number, action, None)
        previous = signal.signal(number, self._handle)
        self.callback(signal.signal, number, previous or signal.SIG_DFL)

    def _pass_on_sigusr1(self) -> None:
        if self.had_sigusr1 and callable(signal.getsignal(signal.SIGUSR1)):
            signal.raise_signal(signal.SIGUSR1)


def stop_signal() -> int:
    """Return the signal that the `StopRequest` in force has kept, or 0."""
    request = _request_in_force()
    return request.signal if request else 0


def _request_in_force() -> StopRequest | None:
    owner = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return owner if isinstance(owner, StopRequest) else None


# A process that a user's function forks must not inherit a `StopRequest`'s SIGTERM, or neither
# `terminate` nor the end of a `multiprocessing.Pool` could stop it. The signal is blocked during
# the fork, since one that came before the child had reset its handler would be lost.
_forking = threading.local()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_forked_child() -> None:
    if _request_in_force():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child
)
