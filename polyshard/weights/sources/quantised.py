"""Reading a quantised checkpoint as an ordinary one, by dequantising each slice that is read."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from polyshard.core.backend import Array, Shape
from polyshard.core.errors import InputError
from polyshard.weights.sources.tensor_files import FLOAT8, FLOATS, Header, Index

# Reads a slice of a tensor as the files hold it, or with None all of it.
ReadStored: TypeAlias = Callable[[str, Index | None], Array]

_KEY = "quantization_config"
_OTHER_KEYS = "quantization", "compression_config"  # MLX's, and llm-compressor's older one
_TEXT = "text_config"


class Format(ABC):
    """One way to store quantised tensors, made from a `quantization_config` and the headers.

    `headers` describes the checkpoint's ordinary form, which has no scales. In it, the tensors
    that `quantised` lists are BF16, the type in which an export writes them.
    """

    def __init__(self, settings: Mapping[str, Any], stored: Mapping[str, Header]) -> None:
        self.settings, self.stored = settings, stored
        self.quantised = self._shapes()
        plain = {key: x for key, x in stored.items() if not self._is_encoding(key)}
        self.headers = plain | {key: Header(x, "BF16") for key, x in self.quantised.items()}

    @abstractmethod
    def _shapes(self) -> dict[str, Shape]:
        """Return the shape of each quantised tensor. Refuse one that cannot be dequantised."""

    @abstractmethod
    def _is_encoding(self, key: str) -> bool:
        """Return whether a stored key is one that the ordinary form lacks, such as a scale's."""

    @abstractmethod
    def read(self, key: str, index: Index, read_stored: ReadStored) -> Array:
        """Return a slice of a quantised tensor, in a type that is wide enough not to round it."""


class Float8(Format):
    """8-bit floats, with a scale for each block of a matrix or one for all of it.

    Despite its name, `weight_scale_inv` multiplies. The blocks at a matrix's edges may be smaller.
    """

    _SCALES = "_scale_inv"

    def _shapes(self) -> dict[str, Shape]:
        shapes = {
            key: shape
            for key, (shape, dtype) in self.stored.items()
            if dtype in FLOAT8 and not self._is_encoding(key)
        }
        self.blocks = {key: self._block(key, shape) for key, shape in shapes.items()}
        for key in self.stored:
            if key.endswith(self._SCALES) and key.removesuffix(self._SCALES) not in shapes:
                raise InputError(f"has {key}, but no FP8 tensor that it scales")
        return shapes

    def _is_encoding(self, key: str) -> bool:
        return key.endswith((self._SCALES, "activation_scale"))

    def _block(self, key: str, shape: Shape) -> Shape:
        """Return the shape of the blocks that share a scale."""
        scales = self.stored.get(key + self._SCALES)
        if scales is None or scales.dtype not in (*FLOATS, "U8", "F8_E8M0"):
            raise InputError(f"stores {key} in FP8, without scales in {key}{self._SCALES}")
        stack = shape[:-2]
        if math.prod(scales.shape) == 1:
            return shape
        if scales.shape in (stack, (*stack, 1, 1)):
            return (1,) * len(stack) + shape[-2:]
        size = self.settings.get("weight_block_size", [128, 128])
        is_pair = isinstance(size, list) and len(size) == 2 <= len(shape)
        if is_pair and all(isinstance(x, int) and x > 0 for x in size):
            block = (1,) * len(stack) + tuple(size)
            if scales.shape == _grid(shape, block):
                return block
        raise InputError(
            f"has scales of shape {scales.shape} for {key} of shape {shape}, which do not fit "
            f"the weight_block_size {size} in its config.json"
        )

    def read(self, key: str, index: Index, read_stored: ReadStored) -> Array:
        codes, block = read_stored(key, index), self.blocks[key]
        values: Array = _all_values(codes.dtype)[codes.view(np.uint8)]
        # The block of each element along each axis.
        places = [np.arange(x.start, x.stop) // size for x, size in zip(index, block, strict=True)]
        scales = self._scales(key, places, read_stored)
        *outer, columns = (x - x[0] for x in places)
        values *= scales[..., columns][np.ix_(*outer)]
        return values

    def _scales(self, key: str, places: list[Array], read_stored: ReadStored) -> Array:
        """Return the part of the grid of scales that covers the blocks in `places`, in fp32."""
        name, grid = key + self._SCALES, _grid(self.quantised[key], self.blocks[key])
        index = tuple(slice(int(x[0]), int(x[-1]) + 1) for x in places)
        if self.stored[name].shape == grid:
            scales = read_stored(name, index)
        else:  # one for each matrix, stored without the axes of size 1
            scales = read_stored(name, None).reshape(grid)[index]
        if scales.dtype == np.uint8:  # exponents
            scales = scales.view(ml_dtypes.float8_e8m0fnu)
        return scales.astype(np.float32)


class Mxfp4(Format):
    """4-bit floats, each 32 of which share a power of two, as in gpt-oss's experts.

    `X_blocks` is [experts, out, in / 32, 16] and `X_scales` is [experts, out, in / 32]. `X` itself
    is [experts, in, out].
    """

    _PARTS = "_blocks", "_scales"
    _GROUP = 32

    def _shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for key in dict.fromkeys(x.rpartition("_")[0] for x in self.stored if self._is_encoding(x)):
            blocks, scales = (self.stored.get(key + part) for part in self._PARTS)
            is_sound = scales and scales.dtype == "U8" and len(scales.shape) == 3
            if not (scales and is_sound and blocks == ((*scales.shape, self._GROUP // 2), "U8")):
                raise InputError(f"lacks {key}_blocks or {key}_scales, or they are not MXFP4's")
            if key in self.stored:
                raise InputError(f"holds {key} twice, once as {key}_blocks")
            experts, outputs, groups = scales.shape
            shapes[key] = experts, groups * self._GROUP, outputs
        return shapes

    def _is_encoding(self, key: str) -> bool:
        return key.endswith(self._PARTS)

    def read(self, key: str, index: Index, read_stored: ReadStored) -> Array:
        experts, inputs, outputs = index
        groups = slice(inputs.start // self._GROUP, -(-inputs.stop // self._GROUP))
        start = groups.start * self._GROUP
        kept = slice(inputs.start - start, inputs.stop - start)
        values = np.empty([x.stop - x.start for x in index], ml_dtypes.bfloat16)
        for matrix, expert in zip(values, range(experts.start, experts.stop), strict=True):
            at = slice(expert, expert + 1), outputs, groups
            codes = read_stored(f"{key}_blocks", (*at, slice(0, self._GROUP // 2)))[0]
            scales = read_stored(f"{key}_scales", at)[0]
            pairs = _mxfp4_pairs()[scales[..., None].astype(np.uint16) << 8 | codes]
            matrix.view(np.uint16)[:] = pairs.view(np.uint16).reshape(len(codes), -1)[:, kept].T
        return values


FORMATS: dict[str, type[Format]] = {"fp8": Float8, "mxfp4": Mxfp4}  # by `quant_method`


class Dequantised:
    """The tensors of a checkpoint's files, with any quantised ones in their ordinary form.

    `settings` are those that `quantisation_of` returns. `source` names the files in errors.
    """

    def __init__(
        self,
        source: object,
        settings: Mapping[str, Any] | None,
        stored: Mapping[str, Header],
        read_stored: ReadStored,
    ) -> None:
        self._read_stored = read_stored
        try:
            self._format = FORMATS[settings["quant_method"]](settings, stored) if settings else None
        except InputError as error:
            raise InputError(
                f"{source} {error}; copy it again if it is incomplete, or use its bf16 weights"
            ) from None
        self.headers = self._format.headers if self._format else stored

    def read(self, key: str, index: Index) -> Array:
        """Return a slice of a tensor. A dequantised one may be more exact than its header says."""
        if self._format and key in self._format.quantised:
            return self._format.read(key, index, self._read_stored)
        return self._read_stored(key, index)

    def whole(self, key: str) -> Array:
        """Return all of a tensor, in the type that its header has."""
        if self._format and key in self._format.quantised:
            index = tuple(slice(0, size) for size in self.headers[key].shape)
            return self.read(key, index).astype(ml_dtypes.bfloat16, copy=False)
        return self._read_stored(key, None)


def quantisation_of(config: Mapping[str, Any], path: Path) -> Mapping[str, Any] | None:
    """Return a config.json's `quantization_config`, if any. Refuse a format not in `FORMATS`."""
    found = None
    for part in (x for x in (config.get(_TEXT), config) if isinstance(x, dict)):
        for key in filter(part.get, (_KEY, *_OTHER_KEYS)):
            found = part[key]
            method = found.get("quant_method") if isinstance(found, dict) else None
            if key != _KEY or str(method) not in FORMATS:
                raise InputError(
                    f"{path} describes a quantised checkpoint: its {key} is {method or found!r}; "
                    f"use the model's fp32, bf16 or fp16 weights, or its {' or '.join(FORMATS)}"
                )
    return found


def without_quantisation(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config.json of a checkpoint's ordinary form."""
    plain = {key: value for key, value in config.items() if not (key == _KEY and value)}
    if isinstance(plain.get(_TEXT), dict):
        plain[_TEXT] = without_quantisation(plain[_TEXT])
    return plain


def _grid(shape: Shape, block: Shape) -> Shape:
    """Return the number of blocks along each axis."""
    return tuple(-(-size // each) for size, each in zip(shape, block, strict=True))


@functools.cache
def _all_values(dtype: np.dtype[Any]) -> Array:
    """Return the fp32 value of each byte of an 8-bit type. A lookup is faster than a cast."""
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


@functools.cache
def _mxfp4_pairs() -> Array:
    """Return, at 256 * scale + byte, the byte's two bf16 values, low nibble first, as 32 bits."""
    nibbles = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    pairs = np.stack([np.tile(nibbles, 16), np.repeat(nibbles, 16)], -1)
    with np.errstate(over="ignore"):
        values = _all_values(np.dtype(ml_dtypes.float8_e8m0fnu))[:, None, None] * pairs
    table: Array = values.astype(ml_dtypes.bfloat16)
    return table.view(np.uint32).ravel()
