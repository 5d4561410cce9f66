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
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from polyshard.core.errors import InputError, RunError
from polyshard.core.group import Group
from polyshard.storage import durable
from polyshard.storage.hub import expand
from polyshard.training.history import other_out
from polyshard.training.profile import is_our_trace
from polyshard.training.records.identity import check_has_effect, compare
from polyshard.training.run import Run
from polyshard.training.validation import Best
from polyshard.weights.checkpoints import bases
from polyshard.weights.checkpoints.reading import (
    MANIFEST,
    Checkpoint,
    checkpoints_in,
    newest_intact,
    prune,
    step_path,
)
from polyshard.weights.loading import open_store
from polyshard.weights.sources.store import Store


class RunFolder(ExitStack):
    """Every rank reads it. Rank 0 holds its lock, and writes all but the checkpoints' shards."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.path = run, expand(run.config.out)
        self.metrics, self.lock = self.path / "metrics.jsonl", self.path / "lock"
        self.best = self.path / "best"
        self.held: os.stat_result | None = None  # of the lock, once this process has it
        self.key = uuid.uuid4().hex[:16]  # by which trackers know the run
        self._reasons: dict[Path, str | None] = {}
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
                    self.enter_context(_locked(self.path))
                    self.held = self.lock.stat()

        def check_history() -> None:
            if not self.run.history.is_current():
                raise InputError(
                    f"another job wrote to {self.path} while this one was starting; run it again"
                )

        world.together(take)
        world.together(check_history)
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
        with self.writing(fix="; train.keep_base=false saves the copy of a model's folder"):
            for store in filter(None, needed):
                # A checkpoint is always kept, since its run would prune it.
                if run.config.train.keep_base or isinstance(store, Checkpoint):
                    kept[store.digest] = bases.keep(store, self.path, open_store)
            if not self._checkpoints():
                bases.remove_unused(self.path, [store.digest for store in needed if store])
        if origin:
            origin.check_unchanged()
        # Another run's checkpoint will be pruned, while a folder of the user's is likely to stay.
        return kept[run.base.digest] if isinstance(run.base, Checkpoint) else run.base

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
        """On rank 0: turn the link `best` to that checkpoint."""
        with self.writing():
            if not best and self.best.is_symlink() and not self.best.exists():
                self.best.unlink()
            if not best or not self._best_is_ours():
                return
            if self.best.is_dir() and not self.best.is_symlink():
                shutil.rmtree(self.best)
        # Without the link, `open_checkpoint` finds the best one by the newest one's record.
        with suppress(OSError):
            durable.link(self.best, step_path(Path(), best.step))

    def prune(self, best: Best | None) -> None:
        """On rank 0: delete all checkpoints but the best, and the newest `train.keep` others.

        A checkpoint that was saved only for being the best goes as soon as it no longer is.
        """
        paths = self._checkpoints()
        regular = [path for path in paths if self._reason_for(path) != "best"]
        spared = [paths[0], *regular[: self.run.config.train.keep], *self.of_earlier_release()]
        with self.writing():
            for path in paths:
                if path not in spared and not (best and path == step_path(self.path, best.step)):
                    prune(path)

    def of_earlier_release(self) -> list[Path]:
        """Checkpoints that are never pruned: that release's adapters kept no copy of a base."""
        return [path for path in self._checkpoints() if self._reason_for(path) is None]

    def _reason_for(self, path: Path) -> str | None:
        """Why a checkpoint was saved. None if an earlier release saved it."""
        if path not in self._reasons:
            try:
                self._reasons[path] = (Checkpoint(path).training or {}).get("reason")
            except InputError:
                self._reasons[path] = "damaged"
        return self._reasons[path]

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
        """The line of the last step that is saved."""
        saved = self._checkpoints()[:1]
        lines = (x for x in self.read_metrics() if step_path(self.path, x["step"]) in saved)
        return next(lines, {})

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
        with suppress(OSError, InputError):
            if not (names := {path.name for path in self.best.iterdir()}):
                return True
            copy = Checkpoint(self.best)
            state = copy.training or {}
            if (state.get("best") or {}).get("step", -1) == state.get("step"):
                original = Checkpoint(step_path(self.path, state["step"]))
                return copy.digest == original.digest and names <= {
                    MANIFEST,
                    *copy.manifest["files"],
                }
        return False

    def _checkpoints(self) -> list[Path]:
        if checkpoints_in(self.path) == [self.path]:
            raise InputError(f"out is a checkpoint, {self.path}; give that as model.from instead")
        return checkpoints_in(self.path / "checkpoints")  # copies elsewhere are the user's


def check_not_in_use(folder: Path) -> None:
    if (folder / "lock").is_file() and (folder / "run.json").is_file():
        with _locked(folder):
            pass


def _locked(folder: Path) -> AbstractContextManager[object]:
    """The system releases the lock however this process ends."""
    try:
        return FileLock(folder / "lock").acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"another run is using {folder}; wait for it, or use {other_out(str(folder))}"
        ) from None
    except OSError as error:
        raise InputError(f"{folder / 'lock'} cannot be locked {durable.remedy(error)}") from None


def _step_of(line: bytes) -> float:
    with suppress(ValueError, LookupError, TypeError):
        if line.endswith(b"\n"):
            return float(json.loads(line)["step"])
    return float("inf")  # cut short by a crash
