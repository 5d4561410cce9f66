"""What reaches a rank from outside its loop: a request to stop, or the silence of a peer."""

from __future__ import annotations

import faulthandler
import signal
import sys
import threading
import time
from contextlib import ExitStack
from typing import Any

from polyshard.core.job import Job
from polyshard.launch import failure

_START_SECONDS = 120  # the least that ranks get to import their framework and meet


class Watchdog(ExitStack):
    """Ends this rank if it goes `job.timeout` seconds without a `beat`."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.closed = job, threading.Event()
        self.callback(self.closed.set)
        self.callback(faulthandler.cancel_dump_traceback_later)
        self.beat("starting", at_least=_START_SECONDS)
        if job.size > 1:
            threading.Thread(target=self._watch, daemon=True).start()

    def beat(self, doing: str, at_least: float = 0) -> None:
        seconds = max(self.job.timeout, at_least)
        self.state = doing, seconds, time.monotonic() + seconds
        if self.job.size > 1 and sys.__stderr__:  # should a framework wait without freeing the GIL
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
    """Notes SIGTERM, SIGHUP and Ctrl-C for the loop to act on. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        super().__init__()
        self.signal = 0
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # nohup
                    previous = signal.signal(number, self.note)
                    self.callback(signal.signal, number, previous or signal.SIG_DFL)

    def note(self, number: int, frame: Any = None) -> None:
        if self.signal and number == signal.SIGINT:
            raise failure.Stopped(number)
        self.signal = self.signal or number
