"""The tensors of an adapter's file, read a slice at a time, and the names that they have there."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.paths import parent
from polyshard.models import Spec
from polyshard.weights.sources.tensor_files import Header, Index

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."  # of every key in that file
# The ends of the keys of an embedding's factors.
EMBEDDING_FACTORS = ".lora_embedding_A", ".lora_embedding_B"


class View(NamedTuple):
    """A tensor that is stored, or is put together from stored ones when it is read."""

    header: Header
    read: Callable[[Index], Array]

    def whole(self) -> Array:
        return self.read(tuple(slice(0, size) for size in self.header.shape))

    def equals(self, other: View) -> bool:
        if self.header.shape != other.header.shape or not self.header.shape:
            return False
        rows, *rest = self.header.shape
        others = [slice(0, size) for size in rest]
        blocks = ((slice(i, min(i + 4096, rows)), *others) for i in range(0, rows, 4096))
        return all(np.array_equal(self.read(index), other.read(index)) for index in blocks)


def wrappers(stacks: Iterable[str]) -> dict[str, str]:
    """Return the module that holds each adapted stack's factors.

    PEFT wraps a layer's experts once for each adapted stack, so the first lies innermost.
    """
    found: dict[str, str] = {}
    for experts, held in itertools.groupby(reversed(list(stacks)), parent):
        found |= {path: experts + ".base_layer" * depth for depth, path in enumerate(held)}
    return found


def older_paths(spec: Spec, path: str) -> tuple[str, ...]:
    """Return the modules that a layer was in transformers 4, if they had other names.

    Model files still use those names. An expert's have "{}" in place of its number.
    """
    for end, stored in spec.in_files.items():
        if f"{path}.weight".endswith(f".{end}"):
            start = f"{path}.weight".removesuffix(end)
            parts = (stored,) if isinstance(stored, str) else stored
            return tuple(parent(start + part) for part in parts if part.endswith(".weight"))
    return ()
