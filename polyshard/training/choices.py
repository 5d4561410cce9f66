"""The objectives and optimizers that a config can name: the built-in ones, and those of plugins."""

from typing import Any, TypeVar

from polyshard.core.optim.adamw import AdamW
from polyshard.core.optim.muon import Muon
from polyshard.core.optim.optimizer import Optimizer
from polyshard.core.registry import Plugins
from polyshard.models import find_plugins
from polyshard.objectives.dpo import DPO
from polyshard.objectives.next_token import NextToken

T = TypeVar("T")
_OBJECTIVES: dict[str, type[NextToken | DPO]] = {kind.name: kind for kind in (NextToken, DPO)}
_OPTIMIZERS: dict[str, type[Optimizer]] = {kind.name: kind for kind in (AdamW, Muon)}


def checked_plugins() -> Plugins:
    plugins = find_plugins()

    def check(provided: dict[str, Any], taken: dict[str, Any], *bases: type) -> None:
        for name, kind in list(provided.items()):
            if name in taken or not (isinstance(kind, type) and issubclass(kind, bases)):
                del provided[name]
                parents = " or ".join(base.__name__ for base in bases)
                plugins.broken[name] = f"it must be a subclass of {parents}, with a name of its own"

    check(plugins.objectives, _OBJECTIVES, NextToken, DPO)
    check(plugins.optimizers, _OPTIMIZERS, Optimizer)
    return plugins


def find_objective(name: str) -> type[NextToken | DPO]:
    return _find("objective", name, _OBJECTIVES)


def find_optimizer(name: str) -> type[Optimizer]:
    return _find("optimizer", name, _OPTIMIZERS)


def _find(what: str, name: str, known: dict[str, T]) -> T:
    if name not in known:
        known = known | getattr(plugins := checked_plugins(), f"{what}s")
        if name not in known:
            raise plugins.unknown(f"unknown {what}", name, known)
    return known[name]
