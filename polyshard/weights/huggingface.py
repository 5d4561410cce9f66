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
from polyshard.models.causal_lm import CausalLM
from polyshard.weights.hub import Source, fetch, read_json

# Constants that older versions of transformers saved among the weights.
_BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")
_FLOATS = ("F64", "F32", "F16", "BF16")


def load(source: Source, mesh: Mesh, *, layers: Sequence[int] | None = None) -> CausalLM:
    """The model in a Hugging Face folder or hub repository, in fp32 and in eval mode.

    `layers` lists how many layers each pipeline stage takes; by default cost decides.
    """
    spec = read_spec(source)
    weights = Weights(source, spec)
    model = CausalLM(mesh, spec, layers=layers)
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
    return spec.parse(fields | spec.normalise(overrides or {}), "model")


class Weights:
    """A model's safetensors files, their headers checked against its spec."""

    def __init__(self, source: Source, spec: Spec) -> None:
        self.source, self.spec = source, spec
        self.files: dict[str, Path] = {}
        found: dict[str, tuple[tuple[int, ...], str]] = {}
        for path in _safetensors_files(source):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    header = file.get_slice(name)
                    self.files[name] = path
                    found[name] = tuple(header.get_shape()), header.get_dtype()

        whole = CausalLM(blueprint(), spec)
        tied = {f"{b.tied_to}.weight": f"{b.path}.weight" for b in whole.blocks if b.tied_to}
        self.stored: dict[str, str] = {}  # from a logical name to the name in the files
        for piece in (piece for parameter in whole.declared() for piece in parameter.pieces):
            spellings = (piece.name, piece.name.removeprefix(spec.prefix), tied.get(piece.name))
            name = next((name for name in spellings if name in found), None)
            if name is None:
                raise self._mismatch(f"has no tensor {piece.name}")
            shape, dtype = found[name]
            if shape != piece.shape:
                raise self._mismatch(f"has {name} of shape {shape} where {piece.shape} is needed")
            if dtype not in _FLOATS:
                raise InputError(
                    f"{source} stores {name} as {dtype}; use fp32, fp16 or bf16 weights"
                )
            self.stored[piece.name] = name
        for name, copy in tied.items():
            if copy in found and not self._are_equal(self.stored[name], copy, found[copy][0][0]):
                raise InputError(
                    f"{source} has different {name} and {copy} though its config ties them; "
                    "set tie_word_embeddings to false"
                )
        for name in found.keys() - self.stored.values() - set(tied.values()):
            if not _BUFFERS.fullmatch(name):
                raise self._mismatch(f"has a tensor {name} that the model has no place for")

    def fill(self, model: CausalLM) -> None:
        for parameter in model.declared():
            parameter.fill(self.read)

    def read(self, piece: Piece) -> Array:
        return self._read(self.stored[piece.name], piece.index)

    def _read(self, name: str, index: tuple[slice, ...]) -> Array:
        # Opened for each read, so that the pages it mapped are released at once.
        with _open(self.files[name]) as file:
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
