"""Reading RoPE's settings, which transformers 4 and 5 spell differently."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, get_args

from polyshard.console import warn_once
from polyshard.core.errors import InputError
from polyshard.models.rope_scaling import NEEDED_KEYS, OPTIONAL_KEYS, ORIGINAL, RopeScaling
from polyshard.models.spelling.keys import with_defaults
from polyshard.settings import Settings


def unfold_rope_parameters(
    values: Mapping[str, Any], theta: str = "rope_theta", scaling: str = "rope_scaling"
) -> dict[str, Any]:
    """Turn transformers 5's `rope_parameters` into the separate keys that it joins."""
    values = dict(values)
    joined = values.pop("rope_parameters", None)
    table = values.get(scaling)
    if table is None:
        table = joined
    elif joined not in (None, table):
        table = _in_both_spellings(joined, table, values.get(theta), scaling)
    if isinstance(table, Mapping):
        table = dict(table)
        outer_keys = {"rope_theta": theta, "partial_rotary_factor": "partial_rotary_factor"}
        if table.get("rope_type") == "proportional":  # whose factor does not narrow the tables
            del outer_keys["partial_rotary_factor"]
        for inner, outer in outer_keys.items():
            value = table.pop(inner, None)
            if value is not None and values.setdefault(outer, value) != value:
                raise InputError(f"{outer} is both {values[outer]} and {value}; keep one")
    if table is not None:
        values[scaling] = table
    return values


def _in_both_spellings(joined: Any, older: Any, theta: Any, name: str) -> Any:
    """Return the `older` table, which transformers prefers, if `joined` says nothing else."""
    if isinstance(joined, Mapping) and isinstance(older, Mapping):
        joined = RopeScaling.normalise(joined)
        known = RopeScaling.normalise(older)
        known.setdefault("rope_theta", theta)
        optional = set(RopeScaling.unused(joined)) - {"rope_theta"}
        if known["rope_type"] == "longrope":  # the rest of the config implies these
            optional |= {"factor", ORIGINAL}
        if all(known[k] == x if k in known else k in optional for k, x in joined.items()):
            return older
    raise InputError(f"{name} and rope_parameters are both given and differ; keep one")


def rope_tables(kind: type[Settings], values: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Return the tables among `values` whose field in `kind` is a `RopeScaling`."""
    return {
        name: values[name]
        for name, field in kind.model_fields.items()
        if RopeScaling in (field.annotation, *get_args(field.annotation))
        and isinstance(values.get(name), Mapping)
    }


def with_rope_lengths(
    kind: type[Settings], values: Mapping[str, Any], positions_field: str
) -> dict[str, Any]:
    """Complete each RoPE table with the lengths that transformers takes from the other keys."""
    values = dict(values)
    known = with_defaults(kind, values)
    for name, table in rope_tables(kind, values).items():
        values[name] = _with_lengths(table, known.get(positions_field), known.get(ORIGINAL))
        if ORIGINAL in values[name] and ORIGINAL not in kind.model_fields:
            values.pop(ORIGINAL, None)
    return values


def _with_lengths(table: Mapping[str, Any], positions: Any, original: Any) -> dict[str, Any]:
    table = RopeScaling.normalise(table)
    rope_type = table["rope_type"]
    if ORIGINAL not in NEEDED_KEYS[rope_type] or not isinstance(positions, int):
        return table
    if original is not None and table.get(ORIGINAL, original) != original:
        warn_once(
            f"{ORIGINAL} is {original!r}, which overrides the {table[ORIGINAL]!r} among the "
            "RoPE parameters, as it does in transformers"
        )
    original = original or table.get(ORIGINAL, positions)
    table[ORIGINAL] = original
    if rope_type in OPTIONAL_KEYS and isinstance(original, int) and original > 0:
        table.setdefault("factor", positions / original)
    return table
