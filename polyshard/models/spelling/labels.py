"""A classifier's labels as a config.json spells them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polyshard.core.errors import InputError

LABEL_KEYS = frozenset({"num_labels", "_num_labels", "id2label", "label2id", "problem_type"})
_USUAL_COUNT = 2  # transformers saves no key for two labels without names


def architectures(config: Mapping[str, Any]) -> list[str]:
    """Return the names of the classes in transformers that a config was saved from."""
    names = config.get("architectures") or []
    return [str(name) for name in (names if isinstance(names, list) else [names])]


def read_labels(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a spec's fields for the labels of a config, or none if it is not a classifier's.

    Only `architectures` tells, since many language models' configs have labels too.
    """
    is_classifier = any(name.endswith("Classification") for name in architectures(config))
    return label_fields(config) if is_classifier else {}


def label_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a spec's fields for the labels of a classifier's config."""
    count, names = config.get("num_labels"), _in_order(config.get("id2label"))
    if count is None:
        count = _USUAL_COUNT if names is None else len(names)
    if names is not None and (len(names) != count or names == _usual_names(count)):
        names = None
    fields = {"num_labels": count, "id2label": names, "problem_type": config.get("problem_type")}
    return {key: value for key, value in fields.items() if value is not None}


def spelled_labels(spec: Any) -> dict[str, Any]:
    """Return the keys of a config.json for the labels of `spec`, if it has any."""
    if spec.num_labels is None:
        return {}
    names = list(enumerate(spec.id2label or _usual_names(spec.num_labels)))
    return {
        "id2label": {str(number): name for number, name in names},
        "label2id": {name: number for number, name in names},
        "problem_type": spec.problem_type,
    }


def _in_order(id2label: Any) -> list[str] | None:
    if id2label is None:
        return None
    try:
        by_number = {int(key): str(name) for key, name in id2label.items()}
        return [by_number[number] for number in range(len(id2label))]
    except (AttributeError, KeyError, ValueError):
        raise InputError(
            'id2label does not number its labels from 0; write it as {"0": "no", "1": "yes"}'
        ) from None


def _usual_names(count: int) -> list[str]:
    return [f"LABEL_{number}" for number in range(count)]
