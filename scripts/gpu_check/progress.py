"""A pytest plugin that logs each test at once, since a step that is killed prints no summary."""

from __future__ import annotations

import faulthandler
import json
import os
import signal
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

VARIABLE = "POLYSHARD_GPU_PROGRESS"  # names the log, which has a line of JSON for each event
STACK_SIGNAL = signal.SIGUSR2  # makes a step print where it is, and end


@dataclass
class Progress:
    """The results of a step's tests so far, as read from its log."""

    collected: int = 0
    passed: int = 0
    failures: dict[str, str] = field(default_factory=dict)  # the message of each failed test
    running: str | None = None  # the test that has begun and not ended

    @classmethod
    def read(cls, log: Path) -> Progress:
        progress = cls()
        for event in read_lines(log):
            progress.collected = event.get("collected", progress.collected)
            progress.running = event.get("running", progress.running)
            if "passed" in event:
                progress.passed += 1
            if "failed" in event:  # a test may fail, and then its teardown too
                earlier = progress.failures.get(event["failed"], "")
                progress.failures[event["failed"]] = f"{earlier}\n\n{event['message']}".strip()
        return progress


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Return the records of a file of JSON lines, without any that its writer did not finish."""
    if not path.exists():
        return []
    records = []
    for line in path.read_text().splitlines():
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


def _log(**event: object) -> None:
    with Path(os.environ[VARIABLE]).open("a") as file:
        file.write(json.dumps(event) + "\n")


def _log_failure(report: Any) -> None:
    printed = [f"{title}:\n{text}" for title, text in report.sections]
    _log(failed=report.nodeid, message="\n\n".join([report.longreprtext, *printed]))


def pytest_configure() -> None:
    # A copy of the descriptor, since pytest captures the original while a test runs.
    faulthandler.register(STACK_SIGNAL, os.dup(2), all_threads=False, chain=True)


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        _log_failure(report)


def pytest_collection_finish(session: Any) -> None:
    _log(collected=len(session.items))


def pytest_runtest_logstart(nodeid: str) -> None:
    _log(running=nodeid)


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed:
        _log_failure(report)
    elif report.passed and report.when == "call":
        _log(passed=report.nodeid)


def pytest_runtest_logfinish() -> None:
    _log(running=None)
