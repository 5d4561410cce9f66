"""Reading text as people save it: UTF-8 or UTF-16, compressed or not, with any line ending."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from polyshard.core.errors import InputError

LONGEST_LINE = 1 << 25  # characters
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # undecodable bytes are read as surrogates

_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}


class TextFile:
    def __init__(self, path: Path, raw: io.BufferedReader) -> None:
        self.path, self.raw = path, raw

    def chunks(self, size: int = 1 << 18) -> Iterator[str]:
        return self._read(lambda file: file.read(size))

    def lines(self) -> Iterator[str]:
        """With their ends, all of which have become a line feed."""
        return self._read(lambda file: file.readline(LONGEST_LINE + 1))

    def _read(self, read: Callable[[io.TextIOWrapper], str]) -> Iterator[str]:
        stream: Any = self.raw
        if stream.seekable():
            stream.seek(0)
        for magic, decompress in _COMPRESSIONS.items():
            if re.match(magic, self.raw.peek(10)):
                stream = decompress(self.raw)
        encoding = _encoding(stream.peek(64)[:64])
        errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
        file, line = io.TextIOWrapper(stream, encoding, errors), 1
        try:
            while text := read(file):
                if len(text) > LONGEST_LINE:
                    raise InputError(
                        f"{self.path}, line {line}: is longer than the limit of {LONGEST_LINE:,} "
                        "characters; split it, or save so long a text as a .txt file"
                    )
                if found := NOT_TEXT.search(text):
                    line += text.count("\n", 0, found.start())
                    raise InputError(
                        f"{self.path}, line {line}: is neither UTF-8 nor UTF-16 text; "
                        "save it as UTF-8"
                    )
                line += text.count("\n")
                yield text
        finally:
            if not file.closed:
                file.detach()  # or it would close `raw`


@contextmanager
def open_file(path: Path) -> Iterator[TextFile]:
    try:
        raw = path.open("rb")
    except FileNotFoundError:
        raise InputError(f"{path} does not exist; paths are relative to {Path.cwd()}") from None
    except OSError as error:
        raise InputError(
            f"{path} cannot be read ({error.strerror}); name a readable file"
        ) from None
    try:
        with raw:
            yield TextFile(path, raw)
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} is damaged or cut short ({error}); copy it again") from None


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, Latin text in UTF-16 shows by the zero in every other byte.
    for encoding, high, low in (("utf-16-le", 1, 0), ("utf-16-be", 0, 1)):
        if start[high::2].count(0) > len(start) / 4 and 0 not in start[low::2]:
            return encoding
    return "utf-8-sig"
