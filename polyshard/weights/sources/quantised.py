"""Reading a quantised checkpoint as an ordinary one, by dequantising each slice that is read."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.weights.sources.formats.bitsandbytes import BITSANDBYTES, STATE
from polyshard.weights.sources.formats.float8 import Float8
from polyshard.weights.sources.formats.format import Format, StoredTensors
from polyshard.weights.sources.formats.mxfp4 import Mxfp4
from polyshard.weights.sources.formats.unsloth import BitsAndBytesWithUnsloth
from polyshard.weights.sources.tensor_files import FLOATS, Index

# The formats, by their `quant_method`.
FORMATS: dict[str, type[Format]] = {
    "fp8": Float8,
    "mxfp4": Mxfp4,
    BITSANDBYTES: BitsAndBytesWithUnsloth,
}

_KEY = "quantization_config"
_OTHER_KEYS = "quantization", "compression_config"  # MLX's, and llm-compressor's older one
_TEXT = "text_config"


class Dequantised:
    """The tensors of a checkpoint's files, with any quantised ones in their ordinary form.

    `settings` are those that `quantisation_of` returns. `source` names the files in errors.
    """

    def __init__(
        self, source: object, settings: Mapping[str, Any] | None, files: StoredTensors
    ) -> None:
        self._files = files
        if not settings and any(STATE in key for key in files.headers):
            raise InputError(
                f"{source} has tensors that bitsandbytes has quantised, and its config.json has no "
                f"{_KEY}; use the config.json that it was published with"
            )
        try:
            self._format = FORMATS[settings["quant_method"]](settings, files) if settings else None
        except InputError as error:
            raise InputError(
                f"{source} {error}; copy it again if it is incomplete, or use its bf16 weights"
            ) from None
        self.headers = self._format.headers if self._format else files.headers
        self.in_four_bits = self._format.in_four_bits if self._format else {}

    def read(self, key: str, index: Index) -> Array:
        """Return a slice of a tensor. A dequantised one may be more exact than its header says."""
        if self._format and key in self._format.quantised:
            return self._format.read(key, index)
        return self._files.read(key, index)

    def whole(self, key: str) -> Array:
        """Return all of a tensor, in the type that its header has."""
        if self._format and key in self._format.quantised:
            shape, dtype = self.headers[key]
            values = self.read(key, tuple(slice(0, size) for size in shape))
            return values.astype(FLOATS[dtype], copy=False)
        return self._files.read(key, None)


def quantisation_of(config: Mapping[str, Any], path: Path) -> Mapping[str, Any] | None:
    """Return a config.json's `quantization_config`, if any. Refuse a format not in `FORMATS`."""
    settings = None
    for part in (x for x in (config.get(_TEXT), config) if isinstance(x, dict)):
        for key in filter(part.get, (_KEY, *_OTHER_KEYS)):
            found = part[key]
            method = _method(found) if isinstance(found, dict) else None
            if key != _KEY or str(method) not in FORMATS:
                raise InputError(
                    f"{path} describes a quantised checkpoint: its {key} is {method or found!r}; "
                    "use the model's fp32, bf16 or fp16 weights, or those in fp8, in mxfp4 or in "
                    "the 4 bits of bitsandbytes"
                )
            settings = found | {"quant_method": method}
    return settings


def _method(settings: Mapping[str, Any]) -> Any:
    """Return the name of a format. The older configs of bitsandbytes have only its switches."""
    if settings.get("load_in_8bit"):
        return f"{BITSANDBYTES} in 8 bits"
    return BITSANDBYTES if settings.get("load_in_4bit") else settings.get("quant_method")


def without_quantisation(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config.json of a checkpoint's ordinary form."""
    plain = {key: value for key, value in config.items() if not (key == _KEY and value)}
    if isinstance(plain.get(_TEXT), dict):
        plain[_TEXT] = without_quantisation(plain[_TEXT])
    return plain
