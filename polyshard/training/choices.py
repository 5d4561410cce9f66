"""The objectives and optimizers that a config can name: the built-in ones, and those of plugins."""

from typing import Any

from polyshard.core.errors import InputError
from polyshard.core.nn.dpo import DPO
from polyshard.core.nn.objectives import NextToken
from polyshard.core.optim.adamw import AdamW
from polyshard.core.optim.muon import Muon
from polyshard.core.optim.optimizer import Optimizer
from polyshard.core.registry import discover


def find_objective(name: str) -> type[NextToken] | type[DPO]:
    return _find("objective", name, (NextToken, DPO), (NextToken, DPO))  # type: ignore[no-any-return]


def find_optimizer(name: str) -> type[Optimizer]:
    return _find("optimizer", name, (AdamW, Muon), (Optimizer,))  # type: ignore[no-any-return]


def _find(what: str, name: str, built_in: tuple[Any, ...], bases: tuple[type, ...]) -> Any:
    known = {kind.name: kind for kind in built_in}
    if name in known:
        return known[name]
    plugins = discover()
    known |= getattr(plugins, f"{what}s")
    if name not in known:
        raise plugins.unknown(f"unknown {what}", name, known)
    if not (isinstance(known[name], type) and issubclass(known[name], bases)):
        wanted = " or ".join(base.__name__ for base in bases)
        raise InputError(f"a plugin's {what} {name!r} is no subclass of {wanted}; make it one")
    return known[name]
