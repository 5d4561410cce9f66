"""Opening compressed files, and the limit on how far they may expand."""

from __future__ import annotations

import gzip
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from polyshard.core.errors import InputError

ALLOWANCE = 64 << 20  # bytes that any file may expand to, on top of its ratio
RATIO = 1000  # prose has about 4, and rows that share a long prompt a few hundred
GZIP_RATIO = 200  # gzip finds only near repeats, and cannot pass about 1,000 whatever it is given
_ROW = 128  # bytes that each row of a table counts for, since even an empty one takes time
_SAVE_AS_TEXT = "save it as JSONL"


def decompressed(raw: io.BufferedReader) -> Any:
    """Return a stream of the content, which is `raw` itself if that is not compressed."""
    from xopen import xopen

    is_parallel_zstd = raw.peek(4)[1:4] == b"*M\x18"  # a first frame that xopen does not know
    return xopen(raw, "rb", threads=0, format="zst" if is_parallel_zstd else None)


def check_stream(path: Path, raw: io.BufferedReader) -> None:
    """Decompress a file once without keeping it, which is far quicker than tokenising it."""
    stream = decompressed(raw)
    if stream is raw:
        return
    size = 0
    ratio = GZIP_RATIO if isinstance(stream, gzip.GzipFile) else RATIO
    while True:
        try:
            block = stream.read(1 << 20)
        except Exception as error:  # the decompressors' errors have no common base
            raise InputError(
                f"{path} is damaged or cut short, or its compression needs more memory than there "
                f"is ({error!r}); copy it again, or decompress it first"
            ) from None
        if not block:
            break
        size += len(block)
        _check_expansion(path, size, raw.tell(), "decompress it first", ratio)


def check_parquet(path: Path, metadata: Any, wanted: Sequence[str]) -> None:
    """Check the sizes that a file declares, since even one row may be too large to decode."""
    size = _ROW * metadata.num_rows
    packed = path.stat().st_size
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            if any(f"{column.path_in_schema}.".startswith(f"{name}.") for name in wanted):
                size += max(column.total_uncompressed_size, 4 * column.num_values)
    _check_expansion(path, size, packed, _SAVE_AS_TEXT)


def check_batches(path: Path, batches: Iterable[Any]) -> None:
    """Decode the batches of a Parquet or Arrow file once without keeping them."""
    size = 0
    packed = path.stat().st_size
    try:
        for batch in batches:
            size += _ROW * len(batch) + sum(map(_decoded_size, batch.columns))
            _check_expansion(path, size, packed, _SAVE_AS_TEXT)
    except MemoryError:  # Arrow decompresses a whole batch, and does not tell its size before
        raise InputError(
            f"{path} has a batch of rows that expands past the limit of the memory; {_SAVE_AS_TEXT}"
        ) from None


def _decoded_size(array: Any) -> int:
    """Count the bytes of an Arrow array, with a text of a dictionary once for each use."""
    from pyarrow import compute, types

    if types.is_dictionary(array.type) and "string" in str(array.type.value_type):
        return compute.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0
    if "dictionary<" in str(array.type) and types.is_struct(array.type):
        return sum(map(_decoded_size, array.flatten()))
    if "dictionary<" in str(array.type) and types.is_nested(array.type):
        return _decoded_size(array.values)
    return int(array.nbytes)


def _check_expansion(path: Path, size: int, packed: int, fix: str, ratio: int = RATIO) -> None:
    """Refuse a file of which `packed` bytes have expanded to `size`, if that is past the limit."""
    if size > ALLOWANCE + ratio * packed:
        raise InputError(
            f"{path} expands past the limit of {ALLOWANCE >> 20} MiB plus {ratio:,} times its "
            f"compressed size; if so repetitive a file is really your data, {fix}"
        )
