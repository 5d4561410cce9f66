"""Reading Hugging Face models: config.json and safetensors, each rank only its own slices."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy its bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from polyshard.core.backend import Array
from polyshard.core.blueprint import blueprint
from polyshard.core.errors import InputError
from polyshard.core.mesh import Mesh
from polyshard.core.sharding import Piece
from polyshard.models import SPECS, Spec
from polyshard.models.build import unfilled
from polyshard.models.model import Model
from polyshard.weights.hub import Source, fetch, read_json

# What older versions of transformers saved among the weights, and no version reads.
_UNUSED = re.compile(
    r".*\.((attn|crossattention)\.(masked_)?bias|rotary_emb\.inv_freq"
    r"|EncDecAttention\.relative_attention_bias\.weight)"
)
_FLOATS = ("F64", "F32", "F16", "BF16")


def load(
    source: Source, mesh: Mesh, *, layers: Sequence[int] | None = None, half: str | None = None
) -> Model:
    """The model in a Hugging Face folder or hub repository, in fp32 and in eval mode.

    `layers` lists how many layers each pipeline stage takes; by default cost decides. `half` loads
    only the "encoder" or the "decoder" of a model that has both.
    """
    spec = read_spec(source)
    weights = Weights(source, spec, half)
    model = unfilled(spec, mesh, layers=layers, half=half)
    weights.fill(model)
    model.eval()
    return model


def read_spec(source: Source, overrides: Mapping[str, Any] | None = None) -> Spec:
    path = fetch(source, "config.json")
    if path is None:
        raise InputError(
            f"{source} has no config.json; give a hub name, or a folder that save_pretrained wrote"
        )
    config = read_json(path)
    kind = config.get("model_type")
    if kind not in list(SPECS):
        raise InputError(f"{path}: model_type {kind!r} is not supported; {', '.join(SPECS)} are")
    spec = SPECS[kind]
    # What is left of a config after `normalise` has refused the unsupported is either a field,
    # or (labels, versions, generation defaults) has no effect on the model's mathematics.
    fields = {k: v for k, v in spec.normalise(config).items() if k in spec.model_fields}
    if path := fetch(source, "generation_config.json", optional=True):  # may list more end tokens
        fields["eos_token_id"] = read_json(path).get("eos_token_id", fields.get("eos_token_id"))
    fields |= spec.implied(config, lambda: _headers(source))
    return spec.parse(fields | spec.normalise(overrides or {}), "model")


class Weights:
    """A model's safetensors files, their headers checked against its spec."""

    def __init__(self, source: Source, spec: Spec, half: str | None = None) -> None:
        self.source, self.spec = source, spec
        self.headers = _headers(source)
        whole = unfilled(spec, blueprint())
        wanted = unfilled(spec, blueprint(), half=half) if half else whole
        self.stored = {  # from a logical name to the name in the files
            piece.name: self._find(piece, whole) for piece in _pieces(wanted)
        }
        known = {name for piece in _pieces(whole) for name in _spellings(piece, whole)}
        for name in sorted(self.headers.keys() - known):
            if not _UNUSED.fullmatch(name):
                raise self._mismatch(f"has a tensor {name} that the model has no place for")

    def _find(self, piece: Piece, whole: Model) -> str:
        names = [name for name in _spellings(piece, whole) if name in self.headers]
        if not names:
            raise self._mismatch(f"has no tensor {piece.name}")
        for name in names:
            _, shape, dtype = self.headers[name]
            if shape != piece.shape:
                raise self._mismatch(f"has {name} of shape {shape} where {piece.shape} is needed")
            if dtype not in _FLOATS:
                raise InputError(
                    f"{self.source} stores {name} as {dtype}; use fp32, fp16 or bf16 weights"
                )
            if name != names[0] and not self._are_equal(names[0], name, shape[0]):
                raise InputError(
                    f"{self.source} has different {names[0]} and {name} though its config ties "
                    "them; set tie_word_embeddings to false"
                )
        return names[0]

    def fill(self, model: Model) -> None:
        for parameter in model.declared():
            parameter.fill(self.read)

    def read(self, piece: Piece) -> Array:
        return self._read(self.stored[piece.name], piece.index)

    def _read(self, name: str, index: tuple[slice, ...]) -> Array:
        # Opened for each read, so that the pages it mapped are released at once.
        with _open(self.headers[name][0]) as file:
            block: Array = file.get_slice(name)[index]
        return block

    def _are_equal(self, name: str, other: str, rows: int) -> bool:
        blocks = ((slice(start, min(start + 4096, rows)),) for start in range(0, rows, 4096))
        return all(np.array_equal(self._read(name, at), self._read(other, at)) for at in blocks)

    def _mismatch(self, what: str) -> InputError:
        return InputError(
            f"{self.source} {what}; use the config that these weights were saved with, and "
            "override no field that changes a shape"
        )


def _pieces(model: Model) -> list[Piece]:
    return [piece for parameter in model.declared() for piece in parameter.pieces]


def _spellings(piece: Piece, whole: Model) -> list[str]:
    """The names under which files hold a tensor: its own, and that of each block that shares it."""
    ties = (f"{b.path}.weight" for b in whole.blocks if f"{b.stored_as}.weight" == piece.name)
    return list(dict.fromkeys([piece.name, piece.name.removeprefix(whole.spec.prefix), *ties]))


def _headers(source: Source) -> dict[str, tuple[Path, tuple[int, ...], str]]:
    """Each tensor's file, shape and type."""
    headers = {}
    for path in _safetensors_files(source):
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118
                header = file.get_slice(name)
                headers[name] = path, tuple(header.get_shape()), header.get_dtype()
    return headers


def _safetensors_files(source: Source) -> list[Path]:
    if single := fetch(source, "model.safetensors", optional=True):
        return [single]
    index = fetch(source, "model.safetensors.index.json")
    if index is None:
        raise InputError(
            f"{source} has no model.safetensors or model.safetensors.index.json; pickled weights "
            "are never loaded, so save the model again with save_pretrained"
        )
    paths = []
    if not isinstance(listed := read_json(index).get("weight_map"), dict):
        raise InputError(f"{index} has no weight_map of tensors to files; copy it again")
    for filename in sorted({str(filename) for filename in listed.values()}):
        if (path := fetch(source, filename)) is None:
            raise InputError(f"{source} lacks {filename}, which its index lists; copy it again")
        paths.append(path)
    return paths


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged ({error}); download or copy it again") from None
