"""The base of the classes that a run's config chooses by name: objectives and optimizers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

C = TypeVar("C", bound="Configurable")


class Configurable:
    """A class whose annotated attributes with defaults are keys of [train]."""

    name: ClassVar[str]  # by which a config chooses it, if it is built in or a plugin's
    config_keys: ClassVar[Mapping[str, str]] = {}  # of the attributes whose key is not their name
    # The setting that a constructor gets as its first argument, whatever it calls that.
    first_argument: ClassVar[str | None] = None

    @classmethod
    def from_config(cls: type[C], train: Any) -> C:
        """Make an instance with its settings. `train` has the keys of [train] as attributes.

        The settings are attributes before the constructor runs, which gets those that it names.
        """
        settings = train.settings_of(cls)
        construct: Callable[..., None] = cls.__init__
        _, *parameters = inspect.signature(construct).parameters.values()
        passed = {each.name: settings[each.name] for each in parameters if each.name in settings}
        made = cls.__new__(cls)
        vars(made).update(settings)
        takes_first = bool(parameters) and parameters[0].kind <= inspect.Parameter.VAR_POSITIONAL
        if cls.first_argument and takes_first and parameters[0].name not in settings:
            construct(made, settings[cls.first_argument], **passed)
            passed[cls.first_argument] = None
        else:
            construct(made, **passed)
        # A dataclass's constructor, called by a subclass's, has put back the other defaults.
        for name, value in settings.items():
            if name not in passed and getattr(made, name) == getattr(cls, name, None):
                vars(made)[name] = value
        return made
