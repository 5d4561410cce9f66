"""Finding backends, the built-in ones included, through the `polyshard` entry points."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec

import pluggy

from polyshard.core.backend import Backend
from polyshard.core.errors import InputError, suggest
from polyshard.core.job import Job

hookspec = pluggy.HookspecMarker("polyshard")
hookimpl = pluggy.HookimplMarker("polyshard")


@dataclass(frozen=True)
class BackendPlugin:
    """Describes a backend without importing its framework, which may be slow or may block."""

    name: str
    framework: str  # its import name
    fix: str  # what to do when it does not import
    load: Callable[[Job], type[Backend]]  # imports the framework

    def check_installed(self) -> None:
        if find_spec(self.framework) is None:
            raise InputError(
                f"backend {self.name!r} needs {self.framework}, which is not installed; {self.fix}"
            )

    def start(self, job: Job, device: str) -> Backend:
        self.check_installed()
        try:
            backend = self.load(job)
        except ImportError as error:
            raise InputError(
                f"backend {self.name!r} does not import ({error}); {self.fix}"
            ) from error
        return backend(job, device)


class Hooks:
    @hookspec
    def polyshard_backend(self) -> BackendPlugin | None:
        """The backend that this plugin provides."""


def discover() -> tuple[dict[str, BackendPlugin], dict[str, str]]:
    """The backends by name, and the error of each plugin that failed to describe itself."""
    backends: dict[str, BackendPlugin] = {}
    broken: dict[str, str] = {}
    for entry in entry_points(group="polyshard"):
        manager = pluggy.PluginManager("polyshard")  # one each, so that a fault stays its own
        manager.add_hookspecs(Hooks)
        try:
            manager.load_setuptools_entrypoints("polyshard", name=entry.name)
            backends.update({plugin.name: plugin for plugin in manager.hook.polyshard_backend()})
        except Exception as error:
            broken[entry.name] = f"{type(error).__name__}: {error}"
    return backends, broken


def find_backend(name: str) -> BackendPlugin:
    backends, broken = discover()
    if name in backends:
        return backends[name]
    if name in broken:
        raise InputError(f"the plugin {name!r} is broken ({broken[name]}); reinstall its package")
    raise InputError(f"unknown backend {name!r}; {suggest(name, backends)}")
