"""How a rank says why it ends: to our launcher, which shows the first reason once, or itself."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import NoReturn

from polyshard.console import log, stderr, stdout

report: Path | None = None  # under our launcher, the file for this process's reason


class Stopped(SystemExit):
    """By a signal, and in good order."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


def leave(message: str, status: int) -> NoReturn:
    """At once, since a framework's exit handler would wait for the other ranks."""
    stdout.file.flush()
    if report:
        launcher, draft = os.getppid(), report.with_suffix(".draft")
        draft.write_text(json.dumps({"time": time.time(), "status": status, "message": message}))
        draft.rename(report)
        # Leaving would break the peers' connections, and bury this error under theirs.
        while os.getppid() == launcher:
            time.sleep(0.5)
    stderr.show_cursor()
    if message:
        log(f"error: {message}")
    os._exit(status)
