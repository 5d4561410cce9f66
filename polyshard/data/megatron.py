"""Megatron's indexed token files: ids in a .bin, and where its documents lie in an .idx."""

from __future__ import annotations

import struct
from collections.abc import Iterator

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.data.files import beside
from polyshard.data.text import TextFile

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def megatron_documents(file: TextFile) -> Iterator[tuple[int, Array]]:
    path = beside(file.path, ".idx")
    with path.open("rb") as index:
        magic, version, code, count, documents = _HEADER.unpack(
            index.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        )
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _TYPES:
        raise InputError(f"{path} is not a Megatron index of integer ids; preprocess it again")
    damaged = InputError(f"{path} does not fit {file.path.name}; copy both again")
    if path.stat().st_size < _HEADER.size + 12 * count + 8 * documents or not documents:
        raise damaged
    table = np.memmap(path, np.uint8, "r", _HEADER.size)
    lengths = table[: 4 * count].view("<i4")
    offsets = table[4 * count : 12 * count].view("<i8")
    firsts = table[12 * count : 12 * count + 8 * documents].view("<i8")
    if firsts[0] != 0 or firsts[-1] != count:
        raise damaged

    dtype, size = np.dtype(_TYPES[code]), file.path.stat().st_size
    for number in range(1, documents):
        if not firsts[number - 1] <= firsts[number] <= count:
            raise damaged
        content = bytearray()
        for i in range(firsts[number - 1], firsts[number]):  # its sentences, if it was split
            offset, length = int(offsets[i]), int(lengths[i]) * dtype.itemsize
            if not 0 <= offset <= offset + length <= size:
                raise damaged
            file.raw.seek(offset)
            content += file.raw.read(length)
        yield number, np.frombuffer(content, dtype)
