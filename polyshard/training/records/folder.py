"""The run folder: who may write to it, what it holds, and where a run takes up again."""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from polyshard.console import log
from polyshard.core.errors import InputError, RunError
from polyshard.core.group import Group
from polyshard.training.config import flatten
from polyshard.training.profile import is_our_trace
from polyshard.training.records.identity import compare, compare_validation
from polyshard.training.run import Run
from polyshard.weights import durable
from polyshard.weights.checkpoint import Checkpoint, checkpoints_in, newest_intact
from polyshard.weights.hub import expand, read_json


class RunFolder(ExitStack):
    """Every rank reads it. Rank 0 holds its lock, and writes all but the checkpoints' shards."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.path = run, expand(run.config.out)
        self.metrics, self.lock = self.path / "metrics.jsonl", self.path / "lock"
        self.held: os.stat_result | None = None  # of the lock, once this process has it
        self.key = uuid.uuid4().hex[:16]  # by which trackers know the run

    @property
    def resolved(self) -> dict[str, Any]:
        """The config with every default filled in."""
        run, resolved = self.run, self.run.config.model_dump()
        resolved["model"] |= {"type": run.spec.model_type, **run.spec.model_dump()}
        resolved["model"] |= {"commit": run.commit} if run.commit else {}
        return resolved

    def check(self) -> None:
        """What can be known before ranks start. Changes nothing."""
        durable.check_writable(self.path)
        durable.check_writable(self.path / "checkpoints")
        paths, described = self._checkpoints(), self._described()
        replaced = ["run.json", "lock"] if not described else []
        if not described and not paths:
            replaced += ["metrics.jsonl", "loss.png", "checkpoints"]
        if self.run.config.train.profile and not is_our_trace(self.path / "trace.json"):
            replaced.append("trace.json")
        for path in (self.path / name for name in replaced):
            if path.exists() and (any(path.iterdir()) if path.is_dir() else path.stat().st_size):
                raise InputError(
                    f"{self.path} holds something other than a run, and a run would write to "
                    f"{path}; move that away, or start the run with out={self.path}-2"
                )
        if self.lock.exists():
            with self._locked():
                pass
        if paths:
            compare(self.run, newest_intact(paths).training)
        elif self.metrics.exists() and self.metrics.stat().st_size:
            compare(self.run, described)

    def open(self, world: Group) -> Checkpoint | None:
        """Take the folder, and find the checkpoint to go on from. Every rank calls this."""

        def take() -> None:
            if world.rank == 0:
                with self.writing():
                    self.path.mkdir(parents=True, exist_ok=True)
                    self.enter_context(self._locked())
                    self.held = self.lock.stat()

        world.together(take)
        paths = self._checkpoints()
        if len(set(world.exchange(bool(paths)))) > 1:
            raise InputError(f"{self.path} is not the same folder on all hosts; use a shared one")
        resumed = newest_intact(paths, world, with_optimizer=True) if paths else None
        if resumed:
            compare(self.run, resumed.training)
        return resumed

    def rewind(self, resumed: Checkpoint | None) -> None:
        """On rank 0: set aside whatever is newer than `resumed`, and record the config."""
        step = resumed.training["step"] if resumed and resumed.training else 0
        with self.writing():
            for path in self.path.glob("checkpoints/step-*.partial"):
                if re.fullmatch(r"step-\d+\.partial", path.name):
                    shutil.rmtree(path)
            for path in self._checkpoints() if resumed else ():
                if resumed and path == resumed.source:
                    break
                count = len(list(path.parent.glob(f"{path.name}.damaged*")))
                path.rename(f"{path}.damaged{count or ''}")
            lines = self.metrics.read_bytes().splitlines(True) if self.metrics.exists() else []
            durable.write(self.metrics, b"".join(line for line in lines if _step_of(line) <= step))

            self.key = self._described().get("id", self.key) if resumed else self.key
            described = self.resolved | {"identity": self.run.identity, "id": self.key}
            durable.write(self.path / "run.json", json.dumps(described, indent=2).encode() + b"\n")
        if resumed and resumed.training:
            log(f"resuming after step {step}, from {resumed.source}")
            for change in compare(self.run, resumed.training):
                log(f"{change}, which data.allow_change permits")
            if warning := compare_validation(self.run, resumed.training):
                log(warning)
            before, now = (
                flatten(c["train"], "train.") for c in (resumed.training["config"], self.resolved)
            )
            for key in (key for key in now if before.get(key, now[key]) != now[key]):
                old, new = ("unset" if x[key] is None else x[key] for x in (before, now))
                log(f"{key} was {old}, and is now {new}")
        elif lines:
            log(f"{self.path} has no checkpoint, so the run starts again from step 1")

    def prune(self) -> None:
        with self.writing():
            for path in self._checkpoints()[self.run.config.train.keep :]:
                shutil.rmtree(path.rename(f"{path}.partial"))  # half gone, it would seem damaged

    def check_held(self) -> None:
        """A folder that was deleted may since have become another run's."""
        with suppress(OSError):
            if self.held is None or os.path.samestat(self.held, self.lock.stat()):
                return
        raise RunError(
            f"{self.path} or its lock was deleted, moved or replaced during the run, which stops "
            "and writes nothing more there; start it again with an out of its own"
        )

    @contextmanager
    def writing(self) -> Iterator[None]:
        self.check_held()
        try:
            yield
        except OSError as error:
            raise RunError(
                f"{self.path} could not be written to {durable.remedy(error)} and run again; its "
                "checkpoints are unharmed"
            ) from None

    def last_metrics(self) -> dict[str, Any]:
        lines = self.metrics.read_bytes().splitlines()
        return dict(json.loads(lines[-1])) if lines else {}

    def _described(self) -> dict[str, Any]:
        """The content of run.json, if a run wrote that."""
        with suppress(InputError):
            if isinstance((described := read_json(self.path / "run.json")).get("identity"), dict):
                return described
        return {}

    def _checkpoints(self) -> list[Path]:
        if checkpoints_in(self.path) == [self.path]:
            raise InputError(f"out is a checkpoint, {self.path}; give that as model.from instead")
        return checkpoints_in(self.path / "checkpoints")  # copies elsewhere are the user's

    def _locked(self) -> AbstractContextManager[object]:
        """The system releases the lock however this process ends."""
        try:
            return FileLock(self.lock).acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"another run is using {self.path}; wait for it, or use out={self.path}-2"
            ) from None
        except OSError as error:
            raise InputError(f"{self.lock} cannot be locked {durable.remedy(error)}") from None


def _step_of(line: bytes) -> float:
    with suppress(ValueError, LookupError, TypeError):
        if line.endswith(b"\n"):
            return float(json.loads(line)["step"])
    return float("inf")  # cut short by a crash
