"""MXFP4, as gpt-oss is published in it."""

from __future__ import annotations

import functools

import ml_dtypes
import numpy as np

from polyshard.core.backend import Array, Shape
from polyshard.core.errors import InputError
from polyshard.weights.sources.formats.format import Format
from polyshard.weights.sources.tensor_files import Header, Index


class Mxfp4(Format):
    """4-bit floats, each 32 of which share a power of two, as in gpt-oss's experts.

    `X_blocks` is [experts, out, in / 32, 16] and `X_scales` is [experts, out, in / 32]. `X` itself
    is [experts, in, out].
    """

    _PARTS = "_blocks", "_scales"
    _GROUP = 32

    def _find_quantised(self) -> dict[str, Header]:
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
        return {key: Header(shape, "BF16") for key, shape in shapes.items()}

    def _is_encoding(self, key: str) -> bool:
        return key.endswith(self._PARTS)

    def read(self, key: str, index: Index) -> Array:
        experts, inputs, outputs = index
        groups = slice(inputs.start // self._GROUP, -(-inputs.stop // self._GROUP))
        start = groups.start * self._GROUP
        kept = slice(inputs.start - start, inputs.stop - start)
        values = np.empty([x.stop - x.start for x in index], ml_dtypes.bfloat16)
        for matrix, expert in zip(values, range(experts.start, experts.stop), strict=True):
            at = slice(expert, expert + 1), outputs, groups
            codes = self.files.read(f"{key}_blocks", (*at, slice(0, self._GROUP // 2)))[0]
            scales = self.files.read(f"{key}_scales", at)[0]
            pairs = _mxfp4_pairs()[scales[..., None].astype(np.uint16) << 8 | codes]
            matrix.view(np.uint16)[:] = pairs.view(np.uint16).reshape(len(codes), -1)[:, kept].T
        return values


@functools.cache
def _mxfp4_pairs() -> Array:
    """Return, at 256 * scale + byte, the byte's two bf16 values, low nibble first, as 32 bits."""
    nibbles = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    pairs = np.stack([np.tile(nibbles, 16), np.repeat(nibbles, 16)], -1)
    scales = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    with np.errstate(over="ignore"):
        values = scales[:, None, None] * pairs
    table: Array = values.astype(ml_dtypes.bfloat16)
    return table.view(np.uint32).ravel()
