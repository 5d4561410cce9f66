"""The console's logs, warnings and progress bars. Everything is printed as text, never markup."""

from __future__ import annotations

import functools
import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

from rich import progress
from rich.console import Console

from polyshard.core.job import Job

WARNED = "POLYSHARD_WARNED"  # set for ranks whose launcher has already warned about their inputs


class _Stream:
    """A standard stream whose reader may go, as `tee` does at Ctrl-C, without ending the run."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(getattr(sys, self.name), attribute)

    def write(self, text: str) -> None:
        with suppress(OSError):
            getattr(sys, self.name).write(text)

    def flush(self) -> None:
        with suppress(OSError):
            getattr(sys, self.name).flush()


stderr, stdout = (
    Console(file=cast(Any, _Stream(name)), markup=False, highlight=False, emoji=False)
    for name in ("stderr", "stdout")
)

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LOG_SECONDS = 5  # between lines, where there is no terminal for a bar


def plain(text: str) -> str:
    """Return `text` with its control characters escaped, so that a terminal does not obey them."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def log(text: str) -> None:
    """Print a line to standard error."""
    stderr.print(plain(text), soft_wrap=True)


@functools.cache
def warn_once(text: str) -> None:
    """Warn once for a whole job: from the command that launches its ranks, or else from rank 0."""
    if WARNED not in os.environ and Job.current().rank == 0:
        logging.getLogger("polyshard").warning("%s", plain(text))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log(record.getMessage())


def show_logs(level: int = logging.INFO) -> None:
    """Send Polyshard's log records of at least `level` to standard error, and nowhere else."""
    logger = logging.getLogger("polyshard")
    logger.handlers = [_Handler()]
    logger.propagate = False
    logger.setLevel(level)


class Progress(ExitStack):
    """A bar with the time left on a terminal, and elsewhere a line every few seconds."""

    def __init__(self, total: int, done: int = 0, *, quiet_at_first: bool = False) -> None:
        super().__init__()
        self.total = total
        self.done_at_start = done
        self.start = time.monotonic()
        self.last_logged = self.start if quiet_at_first else -float("inf")
        self.bar = progress.Progress(
            progress.BarColumn(10),
            progress.TextColumn("{task.description}", markup=False),
            console=stderr,
            transient=quiet_at_first,
            redirect_stdout=False,
        )
        self.task = self.bar.add_task("", total=total, completed=done)
        if stderr.is_terminal:
            self.enter_context(self.bar)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Take the bar off the terminal while standard output is written to it."""
        is_shared = stderr.is_terminal and sys.stdout.isatty()
        if is_shared:
            self.bar.stop()
        yield
        if is_shared:
            self.bar.start()

    def show(self, done: int, text: str) -> None:
        now = time.monotonic()
        left = round((now - self.start) * (self.total - done) / max(done - self.done_at_start, 1))
        text = f"{text}  {left // 3600}:{left // 60 % 60:02}:{left % 60:02} left"
        self.bar.update(self.task, completed=done, description=text)
        if not stderr.is_terminal and now > self.last_logged + _LOG_SECONDS:
            log(text)
            self.last_logged = now
