"""Finding backends, the built-in ones included, and other plugins through their entry points."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import pluggy

from polyshard.core.backend import Backend
from polyshard.core.errors import InputError, suggest
from polyshard.core.job import Job

hookspec = pluggy.HookspecMarker("polyshard")
hookimpl = pluggy.HookimplMarker("polyshard")

# Also entry points, but those exist only where the package is installed, and not in a checkout.
_BUILT_IN = {name: f"polyshard.backends.{name}" for name in ("oneflow", "paddle", "torch")}


@dataclass(frozen=True)
class BackendPlugin:
    """A description of a backend that does not import its framework, which may be slow or block."""

    name: str
    framework: str  # its import name
    fix: str  # what to do when it does not import
    load: Callable[[Job], type[Backend]]  # imports the framework
    trains: bool = True
    fuses: bool = False  # whether the backend `is_fused` on a GPU, for the planner
    # Returns the job that the user has already started the framework in, if they have.
    joined: Callable[[], Job | None] = lambda: None
    # Imports the module that shards and patches transformers' models of this framework.
    huggingface: Callable[[], Any] | None = None
    # Imports the module through which `compare_modules` reads this framework's native modules.
    inspector: Callable[[], Any] | None = None

    def check_trains(self) -> None:
        self.check_installed()
        if not self.trains:
            raise InputError(f"backend {self.name!r} is for inference only; train with another")

    def check_installed(self) -> None:
        if find_spec(self.framework) is None:
            raise InputError(
                f"backend {self.name!r} needs {self.framework}, which is not installed; {self.fix}"
            )

    def start(self, job: Job, device: str, *, plain_kernels: bool = False) -> Backend:
        """Import the framework and join the job."""
        self.check_installed()
        try:
            backend = self.load(job)
        except ImportError as error:
            raise InputError(
                f"backend {self.name!r} does not import ({error}); {self.fix}"
            ) from error
        if plain_kernels:
            backend = backend.with_plain_kernels()
        return backend(job, device)


class Hooks:
    @hookspec
    def polyshard_backend(self) -> BackendPlugin | None:
        """Return the backend that this plugin provides."""

    @hookspec
    def polyshard_model(self) -> type | None:
        """Return the `Spec` of the model that this plugin provides."""

    @hookspec
    def polyshard_objective(self) -> type | None:
        """Return the subclass of `Objective` that this plugin provides."""

    @hookspec
    def polyshard_optimizer(self) -> type | None:
        """Return the subclass of `Optimizer` that this plugin provides."""


class Plugins(NamedTuple):
    """Everything that the installed plugins provide, by name."""

    backends: dict[str, BackendPlugin]
    models: dict[str, Any]
    objectives: dict[str, Any]
    optimizers: dict[str, Any]
    broken: dict[str, str]  # the error of each plugin that failed to describe itself

    def unknown(
        self, what: str, name: object, choices: Iterable[str], lists_all: bool = False
    ) -> InputError:
        """Return the error for a name that is not among `choices`, or whose plugin is broken."""
        if name in list(self.broken):
            error = self.broken[str(name)]
            return InputError(f"the plugin {name!r} is broken ({error}); reinstall its package")
        # A model's near namesake, such as qwen3 for qwen3_next, is seldom what was meant.
        return InputError(f"{what} {name!r}; {suggest('' if lists_all else str(name), choices)}")


def discover() -> Plugins:
    """Load the built-in backends' descriptions, and every plugin with an entry point."""
    found = Plugins({}, {}, {}, {}, {})
    entries = [EntryPoint(name, module, "polyshard") for name, module in _BUILT_IN.items()]
    folders = [Path(entry) for entry in sys.path if os.access(entry or ".", os.F_OK)]
    entries += _installed(*((path, path.stat().st_mtime_ns) for path in folders))
    for entry in entries:
        manager = pluggy.PluginManager("polyshard")  # one each, so that a fault stays its own
        manager.add_hookspecs(Hooks)
        try:
            manager.register(entry.load())
            manager.check_pending()
            provided = (
                {plugin.name: plugin for plugin in manager.hook.polyshard_backend()},
                {spec.model_type: spec for spec in manager.hook.polyshard_model()},
                {kind.name: kind for kind in manager.hook.polyshard_objective()},
                {kind.name: kind for kind in manager.hook.polyshard_optimizer()},
            )
            if not any(provided):
                raise LookupError("it provides no backend and no model, objective or optimizer")
            tables: list[tuple[dict[str, Any], dict[str, Any]]] = list(
                zip(found, provided, strict=False)
            )
            taken = [name for known, new in tables for name in new.keys() & known]
            if taken:
                raise LookupError(f"another plugin already provides {taken[0]!r}")
        except (Exception, SystemExit) as error:
            found.broken[entry.name] = f"{type(error).__name__}: {error}"
        else:
            for known, new in tables:
                known.update(new)
    return found


@functools.lru_cache(maxsize=1)
def _installed(*folders: tuple[Path, int]) -> list[EntryPoint]:
    """Return the entry points of other packages, which takes reading a file of every package.

    `folders` is the import path with its times of change, so that an installation is noticed.
    """
    return [e for e in entry_points(group="polyshard") if e.value not in _BUILT_IN.values()]


def find_backend(name: str) -> BackendPlugin:
    found = discover()
    if name not in list(found.backends):
        raise found.unknown("unknown backend", name, found.backends)
    return found.backends[name]
