"""Giving a stored model another head than it was stored with, as for a new classifier."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polyshard.core.errors import InputError
from polyshard.models import Spec


def with_stored_head(spec: Spec, stored: Mapping[str, Any]) -> Spec | None:
    """Return `spec` with the head that the `stored` fields choose, or None if it has that head.

    Only the fields that choose the head are taken, so the two specs differ in no other tensor.
    """
    choosing = {
        key: stored[key]
        for key, value in spec
        if stored.get(key, value) != value
        and _head_of(spec.model_copy(update={key: stored[key]})) != _head_of(spec)
    }
    return spec.model_copy(update=choosing) if choosing else None


def check_label_count(source: object, stored: object, wanted: object) -> None:
    """Refuse to give a stored classifier another number of labels, or none."""
    if stored is not None and wanted != stored:
        raise InputError(
            f"{source} is a classifier whose num_labels is {stored}, not {wanted!r}; leave "
            "num_labels out to keep its head, or start from the model that it was trained from"
        )


def _head_of(spec: Spec) -> tuple[type, str]:
    choice = spec.head_choice
    return type(choice), choice.path
