"""The keys of [train] that an objective or an optimizer declares, as annotated class attributes."""

from __future__ import annotations

import functools
import inspect
import json
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, create_model
from pydantic.fields import FieldInfo

from polyshard.core.configurable import Configurable
from polyshard.core.errors import InputError
from polyshard.training.choices import ROLES

_STRICT = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)


class OwnSettings:
    """The settings of one class. `reserved` are the keys that [train] has for every run."""

    def __init__(self, kind: type[Configurable], reserved: Collection[str]) -> None:
        self.kind = kind
        role = next(role for role in ROLES if issubclass(kind, role.base))
        # A class with its own `from_config` reads [train]'s keys there, with their usual defaults.
        has_own_reader = inspect.getattr_static(kind, "from_config") is not (
            inspect.getattr_static(Configurable, "from_config")
        )
        taken = set(reserved).difference(() if has_own_reader else role.general_keys)
        taken.update(dir(role.base), inspect.get_annotations(Configurable))
        self.defaults: dict[str, Any] = {}  # as JSON has them
        self._declared_in: dict[str, type] = {}
        for owner in reversed(kind.__mro__):
            for name, annotation in inspect.get_annotations(owner).items():
                if name in taken or name.startswith("_") or "ClassVar" in str(annotation):
                    continue
                default = inspect.getattr_static(kind, name, NotImplemented)
                if isinstance(default, FieldInfo):
                    default = default.get_default(call_default_factory=True)
                try:
                    self.defaults[name] = json.loads(json.dumps(default))
                except (TypeError, ValueError):  # it has no default that a config could hold
                    continue
                self._declared_in[name] = owner

    def parse(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return every setting in its declared type: from `values`, or else its default."""
        given = {name: values[name] for name in self.defaults if name in values}
        changed = {
            name: value
            for name, value in given.items()
            if (type(value), value) != (type(self.defaults[name]), self.defaults[name])
        }
        settings = {name: self._class_default(name) for name in self.defaults}
        if not changed:
            return settings
        try:
            text = json.dumps(changed)  # in which a list may stand for a tuple, even if strict
        except (TypeError, ValueError):
            raise InputError(
                f"{' and '.join(changed)} must be numbers, text, or lists or tables of those"
            ) from None
        return settings | dict(self._model(tuple(changed)).model_validate_json(text))

    def _class_default(self, name: str) -> Any:
        default = inspect.getattr_static(self.kind, name)
        if isinstance(default, FieldInfo):
            return default.get_default(call_default_factory=True)
        return default

    def _model(self, names: tuple[str, ...]) -> type[BaseModel]:
        """Return a validator of some settings. Only their annotations are ever evaluated."""
        fields: dict[str, Any] = {}
        for name in names:
            owner = self._declared_in[name]
            namespace = {
                "__module__": owner.__module__,
                "__annotations__": {name: inspect.get_annotations(owner)[name]},
            }
            try:
                hints = typing.get_type_hints(type(name, (), namespace), include_extras=True)
            except NameError as error:
                raise InputError(
                    f"the annotation of {owner.__name__}.{name} cannot be read ({error}); import "
                    "that name at the top of its file, without `from __future__ import annotations`"
                ) from None
            fields[name] = hints[name], inspect.getattr_static(self.kind, name)
        model: type[BaseModel] = create_model(self.kind.__name__, __config__=_STRICT, **fields)
        return model


own_settings: Callable[[Any, tuple[str, ...]], OwnSettings] = functools.lru_cache(64)(OwnSettings)
