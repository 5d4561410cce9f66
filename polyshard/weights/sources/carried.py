"""A file of tensors that checkpoints carry along unchanged, such as those of a vision tower."""

from __future__ import annotations

import hashlib
import io
import json
import logging
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.storage import durable
from polyshard.weights.sources.tensor_files import Header

_LARGE = 16 << 20  # bytes. A larger file is held on disk, and shared between checkpoints
_CHUNK = 1 << 20


class CarriedFile:
    """A private copy of some tensors as a safetensors file, which outlives their source."""

    def __init__(self, headers: Mapping[str, Header], read: Callable[[str], Array]) -> None:
        self._file = _private_file(sum(header.size for header in headers.values()))
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()  # checkpoints are written in the background
        self._last: Path | None = None  # the copy in the latest checkpoint
        digest = hashlib.sha256()
        for chunk in _serialised(headers, read):
            digest.update(chunk)
            try:
                self._file.write(chunk)
                self._file.flush()
            except OSError as error:
                raise InputError(
                    f"the tensors that the model carries along cannot be kept in "
                    f"{tempfile.gettempdir()} {durable.remedy(error)}, or set TMPDIR to another "
                    "folder"
                ) from None
        self._size = self._file.tell()
        self._entry = {"bytes": self._size, "sha256": digest.hexdigest()}

    def write(self, draft: Path, final: Path, describe: Callable[[Path], Any]) -> Any:
        """Write the file to `draft`, which will be moved to `final`. Return its description.

        A large file is a hard link to the last one, if `describe` finds that unchanged.
        """
        last, self._last = self._last, final.absolute()
        if last and self._size > _LARGE and describe(last) == self._entry:
            with suppress(OSError):  # for example, across file systems
                draft.hardlink_to(last)
                return self._entry
        with draft.open("wb") as file:
            file.writelines(self._chunks())
        return self._entry

    def _chunks(self) -> Iterator[bytes]:
        with self._lock:
            self._file.seek(0)
            yield from iter(lambda: self._file.read(_CHUNK), b"")

    def __deepcopy__(self, memo: object) -> CarriedFile:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the file's content, since another process could not open it."""
        return bytes, (b"".join(self._chunks()),)


def _private_file(size: int) -> IO[bytes]:
    """Open a file with no name. It is in memory if it is small, or if TMPDIR has little room."""
    if size > _LARGE:
        folder = tempfile.gettempdir()
        if 2 * size <= shutil.disk_usage(folder).free:
            return tempfile.TemporaryFile()
        logging.getLogger("polyshard").warning(
            "%s has little room, so the model's %d MiB of unused tensors are kept in memory for "
            "its export; set TMPDIR to a larger folder to avoid that",
            folder,
            size >> 20,
        )
    return io.BytesIO()


def _serialised(headers: Mapping[str, Header], read: Callable[[str], Array]) -> Iterator[bytes]:
    """Yield a safetensors file a tensor at a time. The library would need all of them at once."""
    names = sorted(headers, key=lambda name: -headers[name].item_size)  # which aligns each
    index, start = {}, 0
    for name in names:
        shape, dtype = header = headers[name]
        offsets = [start, start := start + header.size]
        index[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps(index).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        yield read(name).tobytes()
