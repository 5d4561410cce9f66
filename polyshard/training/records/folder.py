"""The run folder: who may write to it, what it holds, and where a run takes up again."""

from __future__ import annotations

import copy
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from polyshard.core.errors import InputError, RunError
from polyshard.core.group import Group
from polyshard.training.history import other_out
from polyshard.training.profile import is_our_trace
from polyshard.training.records.identity import check_has_effect, compare
from polyshard.training.run import Run
from polyshard.training.validation import Best
from polyshard.weights import bases, durable
from polyshard.weights.checkpoint import (
    MANIFEST,
    Checkpoint,
    checkpoints_in,
    newest_intact,
    prune,
    step_path,
)
from polyshard.weights.hub import expand
from polyshard.weights.stored import open_store
from polyshard.weights.tensors import Store


class RunFolder(ExitStack):
    """Every rank reads it. Rank 0 holds its lock, and writes all but the checkpoints' shards."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.path = run, expand(run.config.out)
        self.metrics, self.lock = self.path / "metrics.jsonl", self.path / "lock"
        self.best = self.path / "best"
        self.held: os.stat_result | None = None  # of the lock, once this process has it
        self.key = uuid.uuid4().hex[:16]  # by which trackers know the run
        self.described: dict[str, Any] = {}  # the content of run.json, once `rewind` has set it

    @property
    def resolved(self) -> dict[str, Any]:
        """The config with every default filled in."""
        run, resolved = self.run, copy.deepcopy(self.run.settings)
        resolved["model"] |= {"type": run.spec.model_type, **run.spec.model_dump()}
        resolved["model"] |= {"commit": run.commit} if run.commit else {}
        return resolved

    def check(self) -> None:
        """What can be known before ranks start. Changes nothing."""
        durable.check_writable(self.path)
        durable.check_writable(self.path / "checkpoints")
        history = self.run.history
        paths, described = self._checkpoints(), history.described
        replaced = ["run.json", "lock"] if not described else []
        if not described and not paths:
            replaced += ["metrics.jsonl", "loss.png", "checkpoints"]
        if self.run.config.train.profile and not is_our_trace(self.path / "trace.json"):
            replaced.append("trace.json")
        if self.run.validation and not self._best_is_ours():
            replaced.append("best")
        for path in (self.path / name for name in replaced):
            if path.exists() and (any(path.iterdir()) if path.is_dir() else path.stat().st_size):
                raise InputError(
                    f"{self.path} holds something other than a run, and a run would write to "
                    f"{path}; move that away, or start the run with {other_out(str(self.path))}"
                )
        if self.lock.exists():
            with self._locked():
                pass
        if paths or history.has_begun:
            compare(self.run, history.state)
        if history.checkpoint:
            check_has_effect(self.run, history.state)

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
        if not (found := newest_intact(self.path / "checkpoints")):
            return None
        resumed = found.agreed(world, with_optimizer=True)
        for checkpoint in (found, resumed):
            checkpoint.release()  # the folder's lock protects it, and it must be pruned in its turn
        compare(self.run, resumed.training)
        return resumed

    def keep_bases(self) -> Store | None:
        """On rank 0: keep the local models that the run will need again.

        Returns the adapter's base as the checkpoints are to name it.
        """
        run, origin = self.run, self.run.origin
        needed = [run.base, run.origin_store if run.config.train.has_pairs else None]
        kept = {}
        with self.writing(fix="; or set train.keep_base=false, and leave the model where it is"):
            for store in filter(None, needed if run.config.train.keep_base else ()):
                kept[store.digest] = bases.keep(store, self.path, open_store)
            if not self._checkpoints():
                bases.remove_unused(self.path, [store.digest for store in needed if store])
        if origin:
            origin.check_unchanged()
        # Another run's checkpoint will be pruned, while a folder of the user's is likely to stay.
        return kept.get(run.base.digest, run.base) if isinstance(run.base, Checkpoint) else run.base

    def rewind(self, resumed: Checkpoint | None, record: dict[str, Any]) -> None:
        """On rank 0: set aside whatever is newer than `resumed`, and write `record` to run.json."""
        step = resumed.training["step"] if resumed and resumed.training else 0
        with self.writing():
            for path in self.path.glob("checkpoints/step-*.partial"):
                if re.fullmatch(r"step-\d+\.partial", path.name):
                    shutil.rmtree(path)
            for path in self._checkpoints() if resumed else ():
                if resumed and path.name == resumed.source.name:
                    break
                count = len(list(path.parent.glob(f"{path.name}.damaged*")))
                path.rename(f"{path}.damaged{count or ''}")
            durable.write(self.metrics, b"".join(x for x in self._lines() if _step_of(x) <= step))
        earlier = self.run.history.described if resumed else {}
        self.key = earlier.get("id", self.key)
        initial = {"initial_validation": earlier.get("initial_validation")}
        self.describe(self.resolved | record | initial | {"id": self.key})

    def describe(self, entries: dict[str, Any]) -> None:
        """On rank 0: set those entries of run.json."""
        self.described |= entries
        content = json.dumps(self.described, indent=2).encode() + b"\n"
        with self.writing():
            durable.write(self.path / "run.json", content)

    def best_until(self, resumed: Checkpoint) -> Best | None:
        """The best of the checkpoints up to `resumed` that the folder still has."""
        state = resumed.manifest["training"]
        if (best := state.get("best")) and self._has(best["step"]):
            return Best(**best)
        # That checkpoint has gone, or an earlier release wrote this one.
        found = [
            Best(line["step"], line["val_loss"], yardstick=None)
            for line in self.read_metrics()
            if "val_loss" in line and line["step"] <= state["step"] and self._has(line["step"])
        ]
        return min(found, key=lambda best: best.loss, default=None)

    def point_at(self, best: Best | None) -> None:
        """On rank 0: turn the link `best` to that checkpoint, or remove it."""
        with self.writing():
            if not self._best_is_ours():  # a run that does not validate leaves the user's alone
                return
            if not self.best.is_symlink() and self.best.is_dir():
                shutil.rmtree(self.best)
            if best:
                durable.link(self.best, step_path(Path(), best.step))
            else:
                self.best.unlink(missing_ok=True)

    def prune(self, best: Best | None) -> None:
        """On rank 0: delete all checkpoints but the newest `train.keep` and the best."""
        spared = [*self.of_earlier_release, *([step_path(self.path, best.step)] if best else [])]
        with self.writing():
            for path in self._checkpoints()[self.run.config.train.keep :]:
                if path not in spared:
                    prune(path)

    @cached_property
    def of_earlier_release(self) -> list[Path]:
        """Checkpoints that are never pruned: that release's adapters kept no copy of a base."""
        found = []
        for path in self._checkpoints():
            with suppress(InputError):
                if "history" not in (Checkpoint(path).training or {}):
                    found.append(path)
        return found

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
    def writing(self, fix: str = "") -> Iterator[None]:
        self.check_held()
        try:
            yield
        except OSError as error:
            raise RunError(
                f"{self.path} could not be written to {durable.remedy(error)} and run again; its "
                f"checkpoints are unharmed{fix}"
            ) from None

    def read_metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._lines() if _step_of(line) < float("inf")]

    def last_metrics(self) -> dict[str, Any]:
        lines = self.read_metrics()
        return lines[-1] if lines else {}

    def _lines(self) -> list[bytes]:
        return self.metrics.read_bytes().splitlines(True) if self.metrics.exists() else []

    def _has(self, step: int) -> bool:
        with suppress(InputError):
            return bool(Checkpoint(step_path(self.path, step)))
        return False

    def _best_is_ours(self) -> bool:
        """Whether replacing `best` would lose nothing. A copy of a run may have it as a folder."""
        if self.best.is_symlink():
            return self.best.readlink().match("checkpoints/step-*")
        if not self.best.exists():
            return True
        with suppress(OSError):
            manifests = [(path / MANIFEST).read_bytes() for path in self._checkpoints()]
            names = {path.name for path in self.best.iterdir()} - {MANIFEST}
            manifest = (self.best / MANIFEST).read_bytes()
            return manifest in manifests and names <= json.loads(manifest)["files"].keys()
        return False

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
                f"another run is using {self.path}; wait for it, or use {other_out(str(self.path))}"
            ) from None
        except OSError as error:
            raise InputError(f"{self.lock} cannot be locked {durable.remedy(error)}") from None


def _step_of(line: bytes) -> float:
    with suppress(ValueError, LookupError, TypeError):
        if line.endswith(b"\n"):
            return float(json.loads(line)["step"])
    return float("inf")  # cut short by a crash
