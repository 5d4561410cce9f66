"""FP8, as DeepSeek-V3, Qwen3 and Ministral 3 are published in it."""

from __future__ import annotations

import functools
import math
from typing import Any

import ml_dtypes
import numpy as np

from polyshard.core.backend import Array, Shape
from polyshard.core.errors import InputError
from polyshard.weights.sources.formats.format import Format
from polyshard.weights.sources.tensor_files import FLOAT8, FLOATS, Header, Index


class Float8(Format):
    """8-bit floats, with a scale for each block of a matrix or one for all of it.

    Despite its name, `weight_scale_inv` multiplies. The blocks at a matrix's edges may be smaller.
    """

    _SCALES = "_scale_inv"

    def _find_quantised(self) -> dict[str, Header]:
        shapes = {
            key: shape
            for key, (shape, dtype) in self.stored.items()
            if dtype in FLOAT8 and not self._is_encoding(key)
        }
        self.blocks = {key: self._block(key, shape) for key, shape in shapes.items()}
        for key in self.stored:
            if key.endswith(self._SCALES) and key.removesuffix(self._SCALES) not in shapes:
                raise InputError(f"has {key}, but no FP8 tensor that it scales")
        return {key: Header(shape, "BF16") for key, shape in shapes.items()}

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

    def read(self, key: str, index: Index) -> Array:
        codes, block = self.files.read(key, index), self.blocks[key]
        values: Array = _all_values(codes.dtype)[codes.view(np.uint8)]
        # The block of each element along each axis.
        places = [np.arange(x.start, x.stop) // size for x, size in zip(index, block, strict=True)]
        scales = self._scales(key, places)
        *outer, columns = (x - x[0] for x in places)
        values *= scales[..., columns][np.ix_(*outer)]
        return values

    def _scales(self, key: str, places: list[Array]) -> Array:
        """Return the part of the grid of scales that covers the blocks in `places`, in fp32."""
        name, grid = key + self._SCALES, _grid(self.stored[key].shape, self.blocks[key])
        index = tuple(slice(int(x[0]), int(x[-1]) + 1) for x in places)
        if self.stored[name].shape == grid:
            scales = self.files.read(name, index)
        else:  # one for each matrix, stored without the axes of size 1
            scales = self.files.read(name, None).reshape(grid)[index]
        if scales.dtype == np.uint8:  # exponents
            scales = scales.view(ml_dtypes.float8_e8m0fnu)
        return scales.astype(np.float32)


def _grid(shape: Shape, block: Shape) -> Shape:
    """Return the number of blocks along each axis."""
    return tuple(-(-size // each) for size, each in zip(shape, block, strict=True))


@functools.cache
def _all_values(dtype: np.dtype[Any]) -> Array:
    """Return the fp32 value of each byte of an 8-bit type. A lookup is faster than a cast."""
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
