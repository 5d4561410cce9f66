"""The base of the classes that a run's config chooses by name: objectives and optimizers."""

from __future__ import annotations

import inspect
from typing import Any, ClassVar, TypeVar

C = TypeVar("C", bound="Configurable")


class Configurable:
    """A class whose annotated attributes with defaults are keys of [train]."""

    name: ClassVar[str]  # by which a config chooses it, if it is built in or a plugin's

    @classmethod
    def from_config(cls: type[C], train: Any) -> C:
        """Make an instance with its settings. `train` has the keys of [train] as attributes."""
        settings = train.settings_of(cls)
        made = cls.__new__(cls)
        vars(made).update(settings)  # first, so that a constructor can read them
        taken = inspect.signature(cls.__init__).parameters  # a dataclass's takes them all
        cls.__init__(made, **{name: value for name, value in settings.items() if name in taken})
        return made
