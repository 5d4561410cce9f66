"""The feed of steps to a tracker, chosen so that it shows one curve however often a run resumes.

Neither tracker can take back a step (W&B's rewind and fork are previews). A resumed run therefore
continues its tracked run only if all of that is still in metrics.jsonl. Otherwise a new tracked
run, which gets the earlier steps from metrics.jsonl, supersedes it.
"""

from __future__ import annotations

import fcntl
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, TypeAlias

from pydantic import BaseModel

from polyshard.console import log
from polyshard.storage.memo import digest
from polyshard.training.config import flatten

Line: TypeAlias = dict[str, Any]  # the metrics of one step

_BATCH = 500  # steps that MLflow gets in one call, while it catches up


class TrackedRun(BaseModel):
    """The description of a run that a tracker's process gets at its start."""

    folder: Path
    config: dict[str, Any]
    key: str  # the same whenever the run is resumed
    done: int  # the step that it resumes after
    patience: float  # seconds that the tracker may go on for after the run has ended


class _Attempt(BaseModel):
    """One start or resumption of the run, and what a tracker received from it."""

    key: str
    done: int
    settings: dict[str, Any]
    tracked: str  # the tracker's id for its run
    last_step: int = -1
    last_digest: str | None = None  # of that step's metrics. None until the tracker has every step


class Feed:
    """The steps that one tracker is to get, and a ledger of what it got in earlier attempts.

    The ledger is a file of `_Attempt`s in the run folder, since W&B cannot be asked while offline.
    """

    def __init__(
        self, name: str, run: TrackedRun, ledger: IO[str], inbox: SimpleQueue[Any]
    ) -> None:
        self.name = name
        self.run = run
        self.ledger = ledger
        self.inbox = inbox
        self.state = "killed"  # unless the run says otherwise
        self.last: Line = {}
        # The tracker of a killed attempt may still be sending. It ends within its patience.
        with suppress(OSError):  # some file systems have no locks
            fcntl.flock(ledger, fcntl.LOCK_EX)
        ledger.seek(0)
        self.attempts: list[_Attempt] = []
        for text in ledger:
            with suppress(ValueError):  # cut short by a crash
                attempt = _Attempt.model_validate_json(text)
                if attempt.key == run.key:
                    self.attempts.append(attempt)
        self.previous = self.attempts[-1] if self.attempts else None

    def continuable(self) -> _Attempt | None:
        """Return the previous attempt, if its tracked run ends with a step that is still valid."""
        attempt = self.previous
        if attempt is None:
            return None
        line: Line = {}
        if attempt.last_step >= 0:
            line = next(self.earlier(after=attempt.last_step - 1), {})
        return attempt if digest(line) == attempt.last_digest else None

    def earlier(self, after: int) -> Iterator[Line]:
        """Yield the recorded metrics of the steps after `after`, up to the one that is resumed."""
        if not self.run.done:
            return
        described = json.loads((self.run.folder / "run.json").read_bytes())
        initial = described.get("initial_validation")
        if after < 0 and initial:
            yield without_nulls(initial | {"step": 0})
        with (self.run.folder / "metrics.jsonl").open("rb") as file:
            for text in file:  # to which the run is appending
                if not text.endswith(b"\n"):
                    return
                line = json.loads(text)
                if line["step"] > self.run.done:
                    return
                if line["step"] > after:
                    yield without_nulls(line)

    def batches(self, after: int) -> Iterator[list[Line]]:
        """Yield every step after `after` until the run ends, which sets `state`."""
        earlier = self.earlier(after=-1)
        while batch := list(itertools.islice(earlier, _BATCH)):
            self.last = batch[-1]
            if missing := [line for line in batch if line["step"] > after]:
                yield missing
        message = self.inbox.get()
        while isinstance(message, dict):
            self.last = message
            yield [message]
            message = self.inbox.get()
        self.state = message

    def changes(self) -> dict[str, str]:
        """Return the history of each setting that a resume changed, as in "1; 2 from step 51"."""
        starts: dict[int, dict[str, Any]] = {}  # the settings, by the step after which they apply
        for attempt in self.attempts:
            # An attempt that resumes from an earlier step abandons the starts after that.
            starts = {done: x for done, x in starts.items() if done < attempt.done}
            starts[attempt.done] = attempt.settings
        histories: dict[str, str] = {}
        for (_, before), (done, now) in itertools.pairwise(starts.items()):
            changed = [key for key in now if key in before and before[key] != now[key]]
            for key in changed:
                old, new = ("unset" if x[key] is None else x[key] for x in (before, now))
                histories[key] = f"{histories.get(key, old)}; {new} from step {done + 1}"
        return histories

    def begin(self, tracked: str) -> None:
        """Note which tracked run is about to get steps."""
        run = self.run
        self._append(
            _Attempt(key=run.key, done=run.done, settings=flatten(run.config), tracked=tracked)
        )
        if self.previous and self.previous.tracked != tracked:
            log(
                f"{self.name}: the run {self.previous.tracked} does not match metrics.jsonl, so "
                f"{tracked} supersedes it and gets every step"
            )

    def end(self) -> None:
        """Note that the tracked run has all of this attempt's steps."""
        last = {"last_step": self.last.get("step", -1), "last_digest": digest(self.last)}
        self._append(self.attempts[-1].model_copy(update=last))

    def _append(self, attempt: _Attempt) -> None:
        self.attempts.append(attempt)
        # The newline comes first, in case a crash has cut the previous line short.
        self.ledger.write("\n" + attempt.model_dump_json())
        self.ledger.flush()
        os.fsync(self.ledger.fileno())


def without_nulls(line: Mapping[str, Any]) -> Line:
    return {name: x for name, x in line.items() if x is not None}
