"""The translation between a family's spec and its config.json and tensor files."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from polyshard.core.errors import InputError


class Spelling:
    """The rules by which files spell a family, where the tables on its spec do not suffice.

    A spec's `spelling` is one of these. It holds no state, and no layer depends on it. The files
    themselves are read and written in `weights`.
    """

    # Reading

    def implied_fields(
        self, config: Mapping[str, Any], tensors: Callable[[], Collection[str]]
    ) -> dict[str, Any]:
        """Return the fields that a saved config leaves to the names of the tensors beside it."""
        return {}

    def skips_tensor(self, name: str, fields: Mapping[str, Any]) -> bool:
        """Return whether a stored tensor is of a part that transformers does not load either.

        `fields` are those of the stored model, with their defaults.
        """
        return False

    # Writing

    def config(self, spec: Any) -> dict[str, Any]:
        """Return the fields of `spec` as a config.json that both transformers 4 and 5 read."""
        if not spec.architecture:
            raise InputError(f"transformers has no {spec.model_type} model; use the checkpoint")
        names = {"model_type": spec.model_type, "architectures": [spec.architecture]}
        return {**spec.model_dump(), **names}

    def published_keys(self, spec: Any) -> dict[str, Any]:
        """Return the keys of published configs that are no fields, but that other programs read."""
        return {}
