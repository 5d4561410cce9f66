"""The 4-bit formats of bitsandbytes, as transformers saves a model that has `load_in_4bit`.

A matrix of [outputs, inputs] is flattened by rows, and cut into blocks. For `X.weight` the files
hold:

    X.weight                two codes' indices in each byte, which may be viewed as another type
    X.weight.absmax         each block's scale
    X.weight.quant_state.*  the bytes of a JSON object, with the shape and the settings

Under double quantisation a scale is a byte, which stands for its entry of `nested_quant_map` times
its own block's `nested_absmax`, plus an offset. Each tensor has its own settings, and one without a
state is not quantised, so config.json does not decide anything.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, PositiveInt, ValidationError

from polyshard.core import nf4
from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.weights.sources.formats.format import Format
from polyshard.weights.sources.tensor_files import FLOATS, Header, Index

BITSANDBYTES = "bitsandbytes"
STATE = ".quant_state.bitsandbytes__"  # in a state's key, between the weight's key and its type

_ENCODING = re.compile(rf"\.(nested_)?(absmax|quant_map)$|{re.escape(STATE)}\w+$")
_DTYPES = {name: stored for stored, name in FLOATS.items()}
_SLAB = 1 << 18  # values that are dequantised at a time, whose temporaries stay in the cache

# The two values of each byte. Like bitsandbytes, we go by a tensor's type and not its `quant_map`.
_FP4 = np.outer([1, -1], [0, 0.0625, 8, 12, 4, 6, 2, 3]).astype(np.float32).ravel() / 12
_PAIRS = {"nf4": nf4.PAIRS, "fp4": np.stack([np.repeat(_FP4, 16), np.tile(_FP4, 16)], 1)}


class _State(BaseModel):
    """The settings of one quantised matrix."""

    quant_type: Literal["nf4", "fp4"]
    blocksize: int = Field(gt=0, le=4096, multiple_of=2)
    dtype: Literal["float32", "float16", "bfloat16"]  # of the matrix before it was quantised
    shape: tuple[PositiveInt, ...]
    nested_blocksize: PositiveInt | None = None
    nested_offset: FiniteFloat = 0


class BitsAndBytes(Format):
    """Matrices in NF4 or FP4. As in bitsandbytes' forward pass, a state's type rounds no value."""

    def _find_quantised(self) -> dict[str, Header]:
        self._states = {x.partition(STATE)[0]: self._state(x) for x in self.stored if STATE in x}
        for key in filter(self._is_encoding, self.stored):
            if (weight := _ENCODING.sub("", key)) not in self._states:
                raise InputError(f"has {key}, but no {weight}.quant_state")
        headers = {}
        for key, state in self._states.items():
            self._check_parts(key, state)
            shape = state.shape[::-1] if key in self.files.conv1d else state.shape
            headers[key] = Header(shape, _DTYPES[state.dtype])
        return headers

    def _is_encoding(self, key: str) -> bool:
        return _ENCODING.search(key) is not None

    @property
    def in_four_bits(self) -> dict[str, str]:
        return {
            key: x.quant_type + ("" if x.blocksize == nf4.BLOCK else f" in blocks of {x.blocksize}")
            for key, x in self._states.items()
        }

    def _state(self, key: str) -> _State:
        try:
            return _State.model_validate_json(self.files.read(key, None).tobytes())
        except ValidationError as error:
            first = error.errors()[0]
            where = "".join(f"{name}: " for name in first["loc"][:1])
            raise InputError(f"has a {key} that cannot be read ({where}{first['msg']})") from None

    def _check_parts(self, key: str, state: _State) -> None:
        """Refuse a matrix whose codes or scales are missing, or do not fit its state."""
        if len(state.shape) != 2:
            raise InputError(f"has {key} in 4 bits as {state.shape}, and only matrices are read so")
        count = math.prod(state.shape)
        blocks = _blocks_in(count, state.blocksize)
        codes = self.stored.get(key)
        if not codes or codes.size != _blocks_in(count, 2) or codes.shape[1:] not in ((), (1,)):
            raise InputError(f"lacks {key}, or that is not {state.shape} values of 4 bits")
        sizes = {"absmax": blocks}
        if state.nested_blocksize:
            sizes["nested_absmax"] = _blocks_in(blocks, state.nested_blocksize)
            sizes["nested_quant_map"] = 256
        for part, size in sizes.items():
            dtypes = ["U8"] if part == "absmax" and state.nested_blocksize else FLOATS
            found = self.stored.get(f"{key}.{part}")
            if not found or found.shape != (size,) or found.dtype not in dtypes:
                raise InputError(f"lacks {key}.{part}, or that does not fit its quant_state")

    def read(self, key: str, index: Index) -> Array:
        is_conv1d = key in self.files.conv1d  # which is transposed before it is quantised
        rows, columns = index[::-1] if is_conv1d else index
        values = np.empty([part.stop - part.start for part in index], np.float32)
        matrix = values.T if is_conv1d else values
        step = max(1, _SLAB // self._states[key].shape[1])
        for at in range(0, len(matrix), step):
            matrix[at : at + step] = self._rows(
                key, range(rows.start, rows.stop)[at:][:step], columns
            )
        return values

    def _rows(self, key: str, rows: range, columns: slice) -> Array:
        """Dequantise the blocks that overlap some rows, and return the given columns of those."""
        state = self._states[key]
        size, width = state.blocksize, state.shape[1]
        blocks = slice(rows.start * width // size, _blocks_in(rows.stop * width, size))
        codes, scales = self._codes(key, blocks), self._scales(key, blocks)
        start = rows.start * width % size
        if width % size == 0:  # no block goes on in the next row, so the other columns' can go
            first, last = columns.start // size, _blocks_in(columns.stop, size)
            codes = codes.reshape(len(rows), -1, size // 2)[:, first:last]
            scales = scales.reshape(len(rows), -1)[:, first:last]
            columns = slice(columns.start - first * size, columns.stop - first * size)
            width = (last - first) * size
        values: Array = _PAIRS[state.quant_type].take(codes, 0).reshape(-1, size)
        values *= scales.reshape(-1, 1)
        return values.reshape(-1)[start:][: len(rows) * width].reshape(len(rows), width)[:, columns]

    def _codes(self, key: str, blocks: slice) -> Array:
        """Return the bytes of some blocks. The matrix's last block is padded, if it is short."""
        header, size = self.stored[key], self._states[key].blocksize // 2
        start, stop, item = blocks.start * size, blocks.stop * size, header.item_size
        items = slice(start // item, min(_blocks_in(stop, item), header.shape[0]))
        codes = self.files.read(key, (items,)).reshape(-1).view(np.uint8)[start % item :]
        missing = stop - start - len(codes)
        return np.pad(codes, (0, missing)) if missing > 0 else codes[: stop - start]

    def _scales(self, key: str, blocks: slice) -> Array:
        state, read = self._states[key], self.files.read
        scales = read(f"{key}.absmax", (blocks,))
        if not state.nested_blocksize:
            return scales.astype(np.float32)
        outer = np.arange(blocks.start, blocks.stop) // state.nested_blocksize
        nested = read(f"{key}.nested_absmax", (slice(int(outer[0]), int(outer[-1]) + 1),))
        table = read(f"{key}.nested_quant_map", None).astype(np.float32)
        centred: Array = table[scales] * nested.astype(np.float32)[outer - outer[0]]
        return centred + np.float32(state.nested_offset)


def format_of_stack(formats: Mapping[str, str], keys: Iterable[str]) -> str | None:
    """Return the format of a tensor that is stored under `keys`, if all of them are quantised."""
    held = {formats.get(key, "") for key in keys}
    return " and ".join(sorted(held)) if all(held) else None


def _blocks_in(count: int, size: int) -> int:
    return -(-count // size)
