"""Which steps a tracker is to get, so that it shows one curve however often a run resumes.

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
    """What a tracker's process is told of the run at its start."""

    folder: Path
    config: dict[str, Any]
    key: str  # the same whenever the run is resumed
    done: int  # the step that it resumes after
    patience: float


class _Leg(BaseModel):
    """One start or resumption of the run, and what a tracker received from it."""

    key: str
    done: int
    settings: dict[str, Any]
    tracked: str  # the tracker's id for its run
    last_step: int = -1
    last_digest: str | None = None  # of that step's metrics. None until the tracker has them all


class Feed:
    """The steps that one tracker is to get, and a ledger of what it got from earlier legs.

    The ledger is a file of `_Leg`s in the run folder, since W&B cannot be asked while offline.
    """

    def __init__(
        self, name: str, run: TrackedRun, ledger: IO[str], inbox: SimpleQueue[Any]
    ) -> None:
        self.name, self.run, self.ledger, self.inbox = name, run, ledger, inbox
        self.state = "killed"  # unless the run says otherwise
        self.last: Line = {}
        # The tracker of a killed leg may still be sending. It ends within its patience.
        with suppress(OSError):  # some file systems have no locks
            fcntl.flock(ledger, fcntl.LOCK_EX)
        ledger.seek(0)
        self.legs: list[_Leg] = []
        for text in ledger:
            with suppress(ValueError):  # cut short by a crash
                if (leg := _Leg.model_validate_json(text)).key == run.key:
                    self.legs.append(leg)
        self.previous = self.legs[-1] if self.legs else None

    def continuable(self) -> _Leg | None:
        """Return the previous leg, if its tracked run ends with a step that is still valid."""
        if (leg := self.previous) is None:
            return None
        line = next(self.earlier(after=leg.last_step - 1), {}) if leg.last_step >= 0 else {}
        return leg if digest(line) == leg.last_digest else None

    def earlier(self, after: int) -> Iterator[Line]:
        """Yield the recorded metrics of the steps after `after`, up to the one that is resumed."""
        if not self.run.done:
            return
        described = json.loads((self.run.folder / "run.json").read_bytes())
        if after < 0 and (initial := described.get("initial_validation")):
            yield without_nulls(initial | {"step": 0})
        with (self.run.folder / "metrics.jsonl").open("rb") as file:
            for text in file:  # to which the run is appending
                if not text.endswith(b"\n") or (line := json.loads(text))["step"] > self.run.done:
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
        while isinstance(message := self.inbox.get(), dict):
            self.last = message
            yield [message]
        self.state = message

    def changes(self) -> dict[str, str]:
        """Return the history of each setting that a resume changed, as in "1; 2 from step 51"."""
        starts: dict[int, dict[str, Any]] = {}  # the settings, by the step after which they apply
        for leg in self.legs:
            starts = {done: x for done, x in starts.items() if done < leg.done}  # or abandoned
            starts[leg.done] = leg.settings
        histories: dict[str, str] = {}
        for (_, before), (done, now) in itertools.pairwise(starts.items()):
            for key in (key for key in now if before.get(key, now[key]) != now[key]):
                old, new = ("unset" if x[key] is None else x[key] for x in (before, now))
                histories[key] = f"{histories.get(key, old)}; {new} from step {done + 1}"
        return histories

    def begin(self, tracked: str) -> None:
        """Note which tracked run is about to get steps."""
        run = self.run
        self._append(
            _Leg(key=run.key, done=run.done, settings=flatten(run.config), tracked=tracked)
        )
        if self.previous and self.previous.tracked != tracked:
            log(
                f"{self.name}: the run {self.previous.tracked} does not match metrics.jsonl, so "
                f"{tracked} supersedes it and gets every step"
            )

    def end(self) -> None:
        """Note that the tracked run has all of this leg's steps."""
        last = {"last_step": self.last.get("step", -1), "last_digest": digest(self.last)}
        self._append(self.legs[-1].model_copy(update=last))

    def _append(self, leg: _Leg) -> None:
        self.legs.append(leg)
        self.ledger.write("\n" + leg.model_dump_json())  # even after a line that was cut short
        self.ledger.flush()
        os.fsync(self.ledger.fileno())


def without_nulls(line: Mapping[str, Any]) -> Line:
    return {name: x for name, x in line.items() if x is not None}
