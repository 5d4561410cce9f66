"""Reading Hugging Face models: config.json and safetensors."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.models import Spec
from polyshard.weights.config_json import read_fields
from polyshard.weights.hub import Source, fetch, read_json
from polyshard.weights.memo import remembered
from polyshard.weights.tensors import Header, Store, read_headers, read_slice


class HuggingFaceModel(Store):
    def __init__(self, source: Source) -> None:
        self.source = source

    def fields(self) -> tuple[type[Spec], dict[str, Any]]:
        if (path := fetch(self.source, "config.json")) is None:
            raise InputError(
                f"{self.source} has no config.json and no checkpoint; give a hub name, a folder "
                "that save_pretrained wrote, or a run that has saved"
            )
        config = read_json(path)
        spec, fields = read_fields(config, path)
        if (ends := self.generation_config.get("eos_token_id")) is not None:  # it may list more
            fields["eos_token_id"] = ends
        return spec, fields | spec.implied(config, lambda: self.headers)

    @cached_property
    def headers(self) -> dict[str, Header]:
        return {name: header for name, (_, header) in self._index.items()}

    def read(self, name: str, index: tuple[slice, ...]) -> Array:
        return read_slice(self._index[name][0], name, index)

    @cached_property
    def _index(self) -> dict[str, tuple[Path, Header]]:
        return {name: (path, x) for path in self._files() for name, x in read_headers(path).items()}

    @cached_property
    def digest(self) -> str:
        """It is computed once, and again whenever a file has been touched."""
        files = {str(path.resolve()): path.stat() for path in self._files()}
        key = {name: [x.st_size, x.st_mtime_ns, x.st_ctime_ns] for name, x in files.items()}
        return remembered(["weights", key], self._hash_values)

    def _files(self) -> list[Path]:
        source = self.source
        if single := fetch(source, "model.safetensors", optional=True):
            return [single]
        index = fetch(source, "model.safetensors.index.json")
        if index is None:
            raise InputError(
                f"{source} has no model.safetensors or model.safetensors.index.json; pickled "
                "weights are never loaded, so save the model again with save_pretrained"
            )
        paths = []
        if not isinstance(listed := read_json(index).get("weight_map"), dict):
            raise InputError(f"{index} has no weight_map of tensors to files; copy it again")
        for filename in sorted({str(filename) for filename in listed.values()}):
            if (path := fetch(source, filename)) is None:
                raise InputError(f"{source} lacks {filename}, which its index lists; copy it again")
            paths.append(path)
        return paths


def holds_model(folder: Path) -> bool:
    """Whether it is a Hugging Face folder."""
    return (folder / "config.json").exists() and any(folder.glob("model*.safetensors"))
