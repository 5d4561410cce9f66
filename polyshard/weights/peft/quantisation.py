"""The file in which a PEFT folder records that its adapter was trained on a base in NF4.

PEFT's config has no field for that, and PEFT warns of one that it does not know. The file has:

    bitsandbytes   the keywords of the `BitsAndBytesConfig` with which transformers loads that base
    matrices       each matrix that is held in NF4, with a hash of some of its values
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from polyshard.core.errors import InputError
from polyshard.lora.targets import Modules
from polyshard.weights.sources.store import Weights
from polyshard.weights.sources.text_names import TextNames

QUANTISATION = "base_quantization.json"

_CORNER = 8  # rows and columns of a matrix that its hash covers


def quantisation_record(
    weights: Weights, quantised: Collection[str], modules: Modules, names: TextNames
) -> dict[str, Any]:
    """Return the content of `QUANTISATION`. `names` are those of the model that PEFT adapts."""
    layers = {*modules.linear, *modules.heads, *modules.task_head} - modules.stacks.keys()
    keywords = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": False,
        "llm_int8_skip_modules": sorted(map(names.theirs, layers.difference(quantised))),
    }
    return {"bitsandbytes": keywords, "matrices": {x: _hash(weights, x) for x in quantised}}


def quantised_matrices(
    record: Mapping[str, Any], modules: Modules, whole: Collection[str]
) -> tuple[str, ...]:
    """Return the matrices that `QUANTISATION` lists. The adapter trains some layers `whole`.

    Errors continue a sentence that begins with the adapter's name.
    """
    fix = "export the run again, or remove that file to leave the base unquantised"
    listed = record.get("matrices")
    if not (listed and isinstance(listed, dict)):
        raise InputError(f"has a {QUANTISATION} that lists no matrices; {fix}")
    possible = set(modules.quantisable).difference(whole)
    if wrong := sorted(listed.keys() - possible):
        raise InputError(
            f"has a {QUANTISATION} that lists {wrong[0]}, which is no frozen matrix of its base; "
            f"check the base, or {fix}"
        )
    return tuple(path for path in modules.quantisable if path in listed)


def check_values(record: Mapping[str, Any], weights: Weights) -> None:
    """Refuse a base whose values in NF4 are not those that the adapter was trained on.

    A merged export would apply the adapter twice, and double quantisation gives other scales.
    """
    for path, expected in record["matrices"].items():
        place = weights.places.get(f"{path}.weight")  # half a model has only some
        if place and _hash(weights, path) != expected:
            raise InputError(
                f"{weights.store.source} was trained on a base in NF4, and {path} of "
                f"{place.store.source} quantises to other values; name the model that it was "
                f"trained on with --base, or remove its {QUANTISATION} to use it on any other"
            )


def _hash(weights: Weights, path: str) -> str:
    name = f"{path}.weight"
    *stack, rows, columns = weights.pieces[name].shape
    index = [slice(0, 1) for _ in stack] + [slice(0, min(x, _CORNER)) for x in (rows, columns)]
    values = weights.block(name, tuple(index)) + np.float32(0)  # which turns -0 into 0
    return hashlib.sha256(values.tobytes()).hexdigest()[:8]
