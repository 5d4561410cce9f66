"""Megatron's indexed token files: ids in a .bin, and where its documents lie in an .idx."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.data.files import megatron_sibling
from polyshard.data.files.mistaken import refuse_mistaken
from polyshard.data.formats.text import TextFile, open_file

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_DOCUMENTS = 1024  # read at a time


def _header(path: Path) -> tuple[str, int, int]:
    """Return the dtype of the ids, the number of sequences, and the number of documents plus 1."""
    with open_file(megatron_sibling(path, ".idx")) as index:
        refuse_mistaken(index.path, index.raw)
        start = index.raw.read(_HEADER.size).ljust(_HEADER.size, b"\0")
    magic, version, code, count, documents = _HEADER.unpack(start)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _TYPES:
        raise InputError(
            f"{index.path} is not a Megatron index of integer ids; preprocess it again"
        )
    return _TYPES[code], count, documents


def mapped_ids(path: Path, count: int) -> Array:
    """Memory-map the first `count` token ids of a .bin file."""
    return np.asarray(np.memmap(path, _header(path)[0], "r", shape=count))


def megatron_blocks(file: TextFile) -> Iterator[tuple[int, Array, Array]]:
    """Yield blocks of documents: the number of the first, their ids, and where each ends."""
    path = megatron_sibling(file.path, ".idx")
    kind, count, documents = _header(file.path)
    damaged = InputError(f"{path} does not fit {file.path.name}; copy both again")
    if path.stat().st_size < _HEADER.size + 12 * count + 8 * documents or not documents:
        raise damaged
    table = np.memmap(path, np.uint8, "r", _HEADER.size)
    lengths = table[: 4 * count].view("<i4")  # of sentences, if documents were split into them
    offsets = table[4 * count : 12 * count].view("<i8")
    firsts = table[12 * count : 12 * count + 8 * documents].view("<i8")
    if firsts[0] != 0 or firsts[-1] != count:
        raise damaged

    width = np.dtype(kind).itemsize
    size = file.path.stat().st_size
    for start in range(0, documents - 1, _DOCUMENTS):
        bounds = firsts[start : start + _DOCUMENTS + 1]
        sentences = slice(bounds[0], bounds[-1])
        at = file.raw.tell()
        edges = np.append(0, lengths[sentences].cumsum(dtype=np.int64))
        is_ordered = (np.diff(bounds) >= 0).all() and (np.diff(edges) >= 0).all()
        is_inside = bounds[-1] <= count and at + edges[-1] * width <= size
        if not (is_ordered and is_inside and (offsets[sentences] == at + edges[:-1] * width).all()):
            refuse_mistaken(file.path, file.raw)
            raise damaged
        ids = np.frombuffer(file.raw.read(edges[-1] * width), kind)
        yield start + 1, ids, edges[bounds[1:] - bounds[0]]
