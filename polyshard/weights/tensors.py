"""Named tensors on disk, matched to a model's and read a slice at a time."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (gives NumPy its bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from polyshard.core.backend import Array, Shape
from polyshard.core.errors import InputError
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.parallel.sharding import Piece
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models import Spec
from polyshard.models.build import build_empty
from polyshard.models.model import Model
from polyshard.weights.hub import Source, fetch, read_json

GENERATION = "generation_config.json"

# What older versions of transformers saved among the weights, and no version reads.
_UNUSED = re.compile(
    r".*\.((attn|crossattention)\.(masked_)?bias|rotary_emb\.inv_freq"
    r"|EncDecAttention\.relative_attention_bias\.weight)"
)
_FLOATS = ("F64", "F32", "F16", "BF16")


class Header(NamedTuple):
    shape: Shape
    dtype: str  # as safetensors names it


class Store(ABC):
    """A model on disk."""

    source: Source

    @property
    @abstractmethod
    def headers(self) -> Mapping[str, Header]: ...

    @abstractmethod
    def read(self, name: str, index: tuple[slice, ...]) -> Array: ...

    @abstractmethod
    def fields(self) -> tuple[type[Spec], dict[str, Any]]:
        """Its kind of spec, and that one's fields."""

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """The settings of transformers' `generate`, which travel with the model."""
        return read_json(path) if (path := fetch(self.source, GENERATION, optional=True)) else {}

    def spec(self, overrides: Mapping[str, Any] | None = None) -> Spec:
        kind, fields = self.fields()
        return kind.parse(kind.overridden(fields, overrides or {}), "model")


class Weights:
    """A store's tensors, their headers checked against a spec.

    The spec may have a larger vocabulary. Each new token then starts as the mean of the old ones.
    """

    def __init__(self, store: Store, spec: Spec, half: str | None = None) -> None:
        self.store, (kind, fields) = store, store.fields()
        self.stored_vocab_size = fields.get("vocab_size", kind.model_fields["vocab_size"].default)
        self.has_grown = False
        whole = build_empty(spec, shape_mesh())
        wanted = build_empty(spec, shape_mesh(), half=half) if half else whole
        self.names = {  # from a logical name to the name in the files
            piece.name: self._find(piece, whole) for piece in _pieces(wanted)
        }
        known = {name for piece in _pieces(whole) for name in _spellings(piece, whole)}
        for name in sorted(store.headers.keys() - known):
            if not _UNUSED.fullmatch(name):
                raise self._mismatch(f"has a tensor {name} that the model has no place for")

    def fill(self, parameters: Iterable[Parameter]) -> None:
        for parameter in parameters:
            parameter.fill(self.read)

    def read(self, piece: Piece) -> Array:
        name, (rows, *rest) = self.names[piece.name], piece.index
        if rows.stop <= (old := self.store.headers[name].shape[0]):
            return self.store.read(name, piece.index)
        total = sum(block.sum(0, np.float64) for block in self._blocks(name))
        values = np.empty([part.stop - part.start for part in piece.index], np.float32)
        values[:] = (total / old)[tuple(rest)]  # type: ignore[index]
        if rows.start < old:
            values[: old - rows.start] = self.store.read(name, (slice(rows.start, old), *rest))
        return values

    def _find(self, piece: Piece, whole: Model) -> str:
        store = self.store
        names = [name for name in _spellings(piece, whole) if name in store.headers]
        if not names:
            raise self._mismatch(f"has no tensor {piece.name}")
        for name in names:
            shape, dtype = store.headers[name]
            is_vocabulary = shape[:1] == (self.stored_vocab_size,) and shape[1:] == piece.shape[1:]
            if is_vocabulary and shape[0] < piece.shape[0] == whole.spec.vocab_size:
                self.has_grown = True
            elif shape != piece.shape:
                raise self._mismatch(f"has {name} of shape {shape} where {piece.shape} is needed")
            if dtype not in _FLOATS:
                raise InputError(
                    f"{store.source} stores {name} as {dtype}; use fp32, fp16 or bf16 weights"
                )
            if name != names[0] and not all(
                map(np.array_equal, self._blocks(names[0]), self._blocks(name))
            ):
                raise InputError(
                    f"{store.source} has different {names[0]} and {name} though its config ties "
                    "them; set tie_word_embeddings to false"
                )
        return names[0]

    def _blocks(self, name: str) -> Iterator[Array]:
        """A whole tensor, some thousand rows at a time."""
        rows, *rest = self.store.headers[name].shape
        for start in range(0, rows, 4096):
            index = slice(start, min(start + 4096, rows)), *(slice(0, size) for size in rest)
            yield self.store.read(name, index)

    def _mismatch(self, what: str) -> InputError:
        return InputError(
            f"{self.store.source} {what}; use the config that these weights were saved with, and "
            "override no field that changes a shape"
        )


def _pieces(model: Model) -> list[Piece]:
    return [piece for parameter in model.declared() for piece in parameter.pieces]


def _spellings(piece: Piece, whole: Model) -> list[str]:
    """The names under which files hold a tensor: its own, and that of each block that shares it."""
    ties = (f"{b.path}.weight" for b in whole.blocks if f"{b.stored_as}.weight" == piece.name)
    return list(dict.fromkeys([piece.name, piece.name.removeprefix(whole.spec.prefix), *ties]))


def open_safetensors(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged ({error}); download or copy it again") from None


def read_slice(path: Path, name: str, index: tuple[slice, ...]) -> Array:
    with open_safetensors(path) as file:  # for each read, so that its pages are released at once
        block: Array = file.get_slice(name)[index]
    return block
