"""Reading Hugging Face models: config.json and safetensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.lora.targets import Modules
from polyshard.models import Spec
from polyshard.models.heads import LanguageModelling
from polyshard.models.spelling.keys import with_defaults
from polyshard.storage.hub import HubModel, Source, expand, fetch, read_json
from polyshard.storage.memo import remembered
from polyshard.weights.huggingface.config_json import check_head, read_fields
from polyshard.weights.huggingface.tensor_names import StoredNames, copy_name, names_read
from polyshard.weights.sources.formats.bitsandbytes import BITSANDBYTES, format_of_stack
from polyshard.weights.sources.formats.format import StoredTensors
from polyshard.weights.sources.generation_config import generation_keys
from polyshard.weights.sources.original import Original, read_side_files
from polyshard.weights.sources.quantised import Dequantised, quantisation_of, without_quantisation
from polyshard.weights.sources.store import GENERATION, OBSOLETE, Store, side_files
from polyshard.weights.sources.tensor_files import Header, Index, read_headers
from polyshard.weights.sources.text_names import TextTensors
from polyshard.weights.sources.wrappers import text_config

_HEAD = f"{LanguageModelling.path}.weight"  # no other kind of head can be tied


class HuggingFaceModel(Store):
    """A model in Hugging Face's format, in a local folder or on the hub."""

    may_download = True  # whether describing the model may fetch its weights from the hub

    def __init__(self, source: Source) -> None:
        self.source = source

    @cached_property
    def _config_file(self) -> Path:
        if (path := fetch(self.source, "config.json")) is None:
            raise InputError(
                f"{self.source} has no config.json and no checkpoint; give a hub name, a folder "
                "that save_pretrained wrote, or a run that has saved"
            )
        return path

    @cached_property
    def quantisation(self) -> Mapping[str, Any] | None:
        return quantisation_of(read_json(self._config_file), self._config_file)

    @cached_property
    def source_config(self) -> dict[str, Any]:
        config = read_json(self._config_file)
        return without_quantisation(config) if self.quantisation else config

    @cached_property
    def _config(self) -> tuple[dict[str, Any], type[Spec], dict[str, Any]]:
        """The config of the model, which may be the text model of a wrapper, and its reading."""
        spec, fields = read_fields(self.source_config, self._config_file)
        return text_config(self.source_config), spec, fields

    def fields(self) -> tuple[type[Spec], dict[str, Any]]:
        config, spec, fields = self._config
        fields = fields | self._implied_fields
        check_head(config, spec, fields, self.source)
        ends = self.generation_config.get("eos_token_id")  # it may list more than config.json
        if ends is not None:
            fields = fields | {"eos_token_id": ends}
        return spec, fields | self._untying_fields

    @property
    def _implied_fields(self) -> dict[str, Any]:
        config, spec, _ = self._config
        return spec.spelling.implied_fields(config, lambda: self.headers)

    @cached_property
    def _untying_fields(self) -> dict[str, Any]:
        """The fields that untie a head which differs from the embedding, as transformers 5 does.

        PEFT has been known to leave `tie_word_embeddings` set after merging an adapter into either.
        """
        _, kind, fields = self._config
        if not with_defaults(kind, fields)["tie_word_embeddings"]:
            return {}
        if not self._can_read_weights or _HEAD not in self.headers:
            return {}
        spec = kind.parse(fields | self._implied_fields, "model")
        shared = [f"{x.name}.weight" for x in spec.blocks() if f"{x.path}.weight" == _HEAD]
        if not any(self._differ(_HEAD, name) for name in shared if name != _HEAD):
            return {}
        tied, untied = spec.model_dump(), spec.with_untied_head().model_dump()
        return {key: value for key, value in untied.items() if value != tied[key]}

    @property
    def _can_read_weights(self) -> bool:
        is_on_hub = isinstance(self.source, HubModel)
        return self.may_download if is_on_hub else holds_model(expand(self.source))

    def _differ(self, name: str, other: str) -> bool:
        if other not in self.headers:
            return False
        return not all(map(np.array_equal, self.blocks(name), self.blocks(other)))

    @property
    def generation_defaults(self) -> dict[str, Any]:
        if fetch(self.source, GENERATION, optional=True):
            return self.generation_config
        return generation_keys(self._config[0])

    @cached_property
    def original(self) -> Original:
        headers = self._tensors.headers
        _, spec, _ = self._config
        used = {
            key
            for name, key in self._text.keys.items()
            if not (
                name in self._skipped or OBSOLETE.fullmatch(name) or spec.spelling.is_spare(name)
            )
        }
        unused = dict.fromkeys(key for key in headers if key not in used)
        return Original.of_folder(self.source, headers, unused, self._tensors.whole)

    @cached_property
    def in_four_bits(self) -> Mapping[str, str]:
        if not (self._is_from_bitsandbytes and self._can_read_weights):
            return {}
        stored = self._tensors.in_four_bits
        formats = {name: stored[key] for name, key in self._text.keys.items() if key in stored}
        keys = {name: self._renamed.parts(name, x.shape) for name, x in self.headers.items()}
        return {name: kind for name in keys if (kind := format_of_stack(formats, keys[name]))}

    @property
    def headers(self) -> dict[str, Header]:
        return self._renamed.headers

    def read(self, name: str, index: Index) -> Array:
        return self._renamed.read(
            name, index, partial(self._text.read, read_stored=self._tensors.read)
        )

    @cached_property
    def _renamed(self) -> StoredNames:
        _, spec, _ = self._config
        kept = {key: x for key, x in self._text.headers.items() if key not in self._skipped}
        return StoredNames(self.source, names_read(spec), kept)

    @cached_property
    def _skipped(self) -> set[str]:
        """The stored tensors of parts that the model does not have, and copies of others."""
        _, spec, fields = self._config
        fields = with_defaults(spec, fields)
        keys = self._text.headers
        copies = {copy_name(spec, key) for key in keys}
        return {key for key in keys if key in copies or spec.spelling.skips_tensor(key, fields)}

    @cached_property
    def _text(self) -> TextTensors:
        """The tensors in the files without those of a wrapper's other parts."""
        return TextTensors(self.source_config, self._tensors.headers)

    @cached_property
    def _tensors(self) -> Dequantised:
        """All the tensors in the files, under the keys that they have there."""
        found = {key: (path, x) for path in self._files() for key, x in read_headers(path).items()}
        headers = {key: header for key, (_, header) in found.items()}
        reader, conv1d = self.reader, self._conv1d_keys() if self._is_from_bitsandbytes else ()
        files = StoredTensors(headers, lambda key, at: reader.read(found[key][0], key, at), conv1d)
        return Dequantised(self.source, self.quantisation, files)

    @property
    def _is_from_bitsandbytes(self) -> bool:
        return (self.quantisation or {}).get("quant_method") == BITSANDBYTES

    def _conv1d_keys(self) -> set[str]:
        _, kind, fields = self._config
        spec = kind.parse(fields, "model")
        names = {f"{path}.weight" for path in Modules(spec).transposed}
        return names | {name.removeprefix(spec.prefix) for name in names}

    @cached_property
    def digest(self) -> str:
        """A hash of all the weights, which is cached until one of their files is touched."""
        stats = {path.name: path.stat() for path in self._files()}
        key = {  # not by its path, so that a hard link shares the result
            name: [x.st_dev, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns]
            for name, x in stats.items()
        }
        return remembered(["weights", key, self.quantisation], self._hash_values)

    def _hashed(self) -> Iterator[bytes]:
        """Include a wrapper's other parts, since a run's copy of its base must have the same.

        Include which weights are in 4 bits too, since that decides which ones QLoRA quantises.
        """
        yield from super()._hashed()
        yield from (f"{name} {kind}".encode() for name, kind in sorted(self.in_four_bits.items()))
        for key in sorted(self._tensors.headers.keys() - self._text.keys.values()):
            yield self._tensors.whole(key).tobytes()

    def files(self) -> dict[str, Path | bytes]:
        weights = {str(path.relative_to(expand(self.source))): path for path in self._files()}
        files = side_files(self.source, "model.safetensors.index.json")
        return files | read_side_files(self.source) | weights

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
        listed = read_json(index).get("weight_map")
        if not isinstance(listed, dict):
            raise InputError(f"{index} has no weight_map of tensors to files; copy it again")
        for filename in sorted({str(filename) for filename in listed.values()}):
            if Path(filename).is_absolute() or ".." in Path(filename).parts:
                raise InputError(
                    f"{index} lists {filename}, which is outside its folder; move the file into "
                    "the folder, and correct the index"
                )
            if (path := fetch(source, filename)) is None:
                raise InputError(f"{source} lacks {filename}, which its index lists; copy it again")
            paths.append(path)
        return paths


def holds_model(folder: Path) -> bool:
    """Return whether `folder` has a Hugging Face model: config.json and safetensors files."""
    return (folder / "config.json").exists() and any(folder.glob("model*.safetensors"))
