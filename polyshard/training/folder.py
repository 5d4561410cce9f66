"""The run folder: who may write to it, what it holds, and where a run takes up again."""

from __future__ import annotations

import fcntl
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from polyshard.console import log
from polyshard.core.errors import InputError, RunError
from polyshard.core.group import Group
from polyshard.training.config import flatten
from polyshard.training.run import Run
from polyshard.weights import durable
from polyshard.weights.checkpoint import Checkpoint, checkpoints_in, newest_intact
from polyshard.weights.hub import expand, read_json


class RunFolder(ExitStack):
    """Every rank reads it. Rank 0 holds its lock, and writes all but the checkpoints' shards."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.path = run, expand(run.config.out)
        self.metrics = self.path / "metrics.jsonl"

    def check(self) -> None:
        """What can be known before ranks start. Changes nothing."""
        durable.check_writable(self.path)
        if (self.path / "lock").exists():
            with self._lock():
                pass
        if paths := self._checkpoints():
            self._compare(newest_intact(paths))
        elif self.metrics.exists() and self.metrics.stat().st_size:
            described = self.path / "run.json"
            self._compare_to(read_json(described).get("identity") if described.exists() else None)

    def open(self, world: Group) -> Checkpoint | None:
        """Take the folder, and find the checkpoint to go on from. Every rank calls this."""

        def take() -> None:
            if world.rank == 0:
                with self.writing():
                    self.path.mkdir(parents=True, exist_ok=True)
                    self.enter_context(self._lock())

        world.together(take)
        paths = self._checkpoints()
        if len(set(world.exchange(bool(paths)))) > 1:
            raise InputError(f"{self.path} is not the same folder on all hosts; use a shared one")
        resumed = newest_intact(paths, world, with_optimizer=True) if paths else None
        if resumed:
            self._compare(resumed)
        return resumed

    def rewind(self, resumed: Checkpoint | None) -> None:
        """On rank 0: set aside whatever is newer than `resumed`, and record the config."""
        step = resumed.training["step"] if resumed and resumed.training else 0
        with self.writing():
            for path in self.path.glob("checkpoints/*.partial"):
                shutil.rmtree(path)
            for path in self._checkpoints() if resumed else ():
                if resumed and path == resumed.source:
                    break
                count = len(list(path.parent.glob(f"{path.name}.damaged*")))
                path.rename(f"{path}.damaged{count or ''}")
            lines = self.metrics.read_bytes().splitlines(True) if self.metrics.exists() else []
            durable.write(self.metrics, b"".join(line for line in lines if _step_of(line) <= step))

            resolved = self.run.config.model_dump()
            resolved["model"] |= {"type": self.run.spec.model_type, **self.run.spec.model_dump()}
            resolved["model"] |= {"commit": self.run.commit} if self.run.commit else {}
            text = json.dumps(resolved | {"identity": self.run.identity}, indent=2) + "\n"
            durable.write(self.path / "run.json", text.encode())
        if resumed and resumed.training:
            log(f"resuming after step {step}, from {resumed.source}")
            before, now = (
                flatten(c["train"], "train.") for c in (resumed.training["config"], resolved)
            )
            for key in (key for key in now if before.get(key, now[key]) != now[key]):
                log(f"{key} was {before[key]}, and is now {now[key]}")
        elif lines:
            log(f"{self.path} has no checkpoint, so the run starts again from step 1")

    def prune(self) -> None:
        with self.writing():
            for path in self._checkpoints()[self.run.config.train.keep :]:
                shutil.rmtree(path.rename(f"{path}.partial"))  # half gone, it would seem damaged

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"{self.path} could not be written to ({error.strerror}); its checkpoints are "
                "unharmed, so make room and run again"
            ) from None

    def _checkpoints(self) -> list[Path]:
        if checkpoints_in(self.path) == [self.path]:
            raise InputError(f"out is a checkpoint, {self.path}; give that as model.from instead")
        return checkpoints_in(self.path / "checkpoints")  # copies elsewhere are the user's

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """The system releases it however this process ends."""
        with (self.path / "lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another run is using {self.path}; wait for it, or use out={self.path}-2"
                ) from None
            yield

    def _compare(self, checkpoint: Checkpoint) -> None:
        self._compare_to(checkpoint.training["identity"] if checkpoint.training else None)

    def _compare_to(self, before: dict[str, object] | None) -> None:
        elsewhere, now = f"start a new run with out={self.path}-2", self.run.identity
        if before is None:
            raise InputError(f"{self.path} holds something other than a run; {elsewhere}")
        # A later release may give specs more fields, whose defaults change nothing.
        fields = {key.split(".")[1] for key in before if key.startswith("model.")}
        keys = [
            k
            for k in {**now, **before}
            if not k.startswith("model.") or k.split(".")[1] in fields or "(" in k
        ]
        changes = [
            f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
            for key in keys
            if before.get(key) != now.get(key)
        ]
        if changes:
            raise InputError(
                f"{self.path} holds a different run: {', '.join(changes[:6])}; "
                f"undo that to resume, or {elsewhere}"
            )


def _step_of(line: bytes) -> float:
    with suppress(ValueError, LookupError, TypeError):
        if line.endswith(b"\n"):
            return float(json.loads(line)["step"])
    return float("inf")  # cut short by a crash
