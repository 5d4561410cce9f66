"""Finding the objective or the optimizer that a config names."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from polyshard.core.configurable import Configurable
from polyshard.core.errors import InputError
from polyshard.core.optim.adamw import AdamW
from polyshard.core.optim.muon import Muon
from polyshard.core.optim.optimizer import Optimizer
from polyshard.core.registry import Plugins
from polyshard.models import find_plugins
from polyshard.objectives.built_in import DEFAULT_OBJECTIVE, OBJECTIVES
from polyshard.objectives.objective import Objective
from polyshard.users_code import member_of_file, name_in_module


@dataclass(frozen=True)
class Role:
    """A key of [train] whose value chooses a class."""

    key: str
    base: type[Configurable]
    built_in: Mapping[str, type[Configurable]]
    default: str
    required: tuple[str, ...]  # the methods that a subclass must define
    # The keys of [train] itself that a subclass may declare, to get them and set their defaults.
    general_keys: tuple[str, ...] = ()

    def of_plugins(self, plugins: Plugins) -> dict[str, Any]:
        provided: dict[str, Any] = getattr(plugins, f"{self.key}s")
        return provided


OBJECTIVE = Role("objective", Objective, OBJECTIVES, DEFAULT_OBJECTIVE, required=("loss",))
OPTIMIZER = Role(
    "optimizer",
    Optimizer,
    {kind.name: kind for kind in (AdamW, Muon)},
    AdamW.name,
    required=("state_names", "update"),
    general_keys=("betas", "eps", "weight_decay"),
)
ROLES = OBJECTIVE, OPTIMIZER


class Choice(str):
    """The name under which a run records its objective or optimizer, together with the class."""

    kind: Any
    role: Role
    given: Any  # the name or the class, from which another process can make the same choice

    def __reduce__(self) -> tuple[Any, ...]:
        return choose, (self.role, self.given)


def choose(role: Role, given: Any) -> Choice:
    """Resolve a built-in or a plugin's name, a `file.py:Class`, or a class."""
    if isinstance(given, Choice):
        return given
    if isinstance(given, type):
        kind, name = given, _name_of_class(role, given)
    elif not isinstance(given, str):
        raise InputError(
            f'{role.key} is {given!r}; give a name such as "{role.default}", a "file.py:Class", or '
            "from Python a class and not an instance"
        )
    elif is_users_code(given):
        kind, name = member_of_file(given, f"{role.key} is {given!r}", "class"), given
    else:
        kind, name = _by_name(role, given), given
    _check_class(role, name, kind)
    choice = Choice(name)
    choice.kind, choice.role, choice.given = kind, role, given
    return choice


def is_users_code(name: object) -> bool:
    """Whether a name is a `file.py:Class`. A stored run's must never be imported unasked."""
    return isinstance(name, str) and (":" in name or name.endswith(".py"))


def as_typed(name: str) -> str:
    """Return a recorded `file.py:Class` as a command would give it. A script's file is unknown."""
    return shlex.quote(name.replace("__main__.py:", "FILE.py:"))


def identity_of(role: Role, given: Any) -> str:
    """Return what tells one choice from another, without importing anything.

    A user's class is known by its own name, so that its file may move.
    """
    name = _name_of_class(role, given) if isinstance(given, type) else str(given)
    return f"class {name.rpartition(':')[2]}" if is_users_code(name) else name


def checked_plugins() -> Plugins:
    """Return the installed plugins, with unfit objectives and optimizers among the broken ones."""
    plugins = find_plugins()
    for role in ROLES:
        provided = role.of_plugins(plugins)
        for name, kind in list(provided.items()):
            if name in role.built_in or not (
                isinstance(kind, type) and issubclass(kind, role.base)
            ):
                del provided[name]
                plugins.broken[name] = (
                    f"it must be a subclass of {role.base.__name__}, with a name of its own"
                )
    return plugins


def _by_name(role: Role, name: str) -> Any:
    if name in role.built_in:
        return role.built_in[name]
    plugins = checked_plugins()
    known = {**role.built_in, **role.of_plugins(plugins)}
    if name not in known:
        raise plugins.unknown(f"unknown {role.key}", name, known)
    return known[name]


def _name_of_class(role: Role, kind: type) -> str:
    """Return a class's built-in or plugin name, or else `file.py:Class`."""
    name = getattr(kind, "name", None)
    if isinstance(name, str):
        known = role.built_in if name in role.built_in else role.of_plugins(checked_plugins())
        if known.get(name) is kind:
            return name
    return name_in_module(kind)


def _check_class(role: Role, name: str, kind: Any) -> None:
    base = role.base.__name__
    if not (isinstance(kind, type) and issubclass(kind, role.base)):
        raise InputError(
            f"{role.key} is {name!r}, which is no {role.key}; derive it from "
            f"polyshard.plugins.{base}"
        )
    for method in role.required:
        if getattr(kind, method) is getattr(role.base, method):
            raise InputError(f"{role.key} is {name!r}, which has no method {method}; define one")
    for member, value in vars(kind).items():
        usual = getattr(role.base, member, None)
        is_plain = isinstance(value, int | float | str) and not member.startswith("_")
        if is_plain and usual is not None and not isinstance(usual, property | type(value)):
            raise InputError(
                f"{role.key} is {name!r}, whose {member} hides a member of every {base}; rename it"
            )
