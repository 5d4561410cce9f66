"""Ending a process with a reason.

A rank under our launcher reports the reason to it, and the launcher shows only the first one. Any
other process prints the reason itself.
"""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import NoReturn

from polyshard.console import log, stderr, stdout

report: Path | None = None  # under our launcher, the file for this process's reason


class Stopped(SystemExit):
    """An orderly exit that a signal has asked for. The status is 128 plus the signal's number."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


def leave(message: str, status: int) -> NoReturn:
    """Report `message`, and exit at once: a framework's exit handler would wait for its peers."""
    stdout.file.flush()
    if report:
        launcher = os.getppid()
        draft = report.with_suffix(".draft")
        draft.write_text(json.dumps({"time": time.time(), "status": status, "message": message}))
        draft.rename(report)
        # Leaving would break the peers' connections, and bury this error under theirs.
        while os.getppid() == launcher:
            time.sleep(0.5)
    stderr.show_cursor()
    if message:
        log(f"error: {message}")
    os._exit(status)
