"""Reading text as people save it: UTF-8 or UTF-16, compressed or not, with any line ending."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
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
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # or a frame to skip
_DAMAGE = OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError
_TEXT = "give text, or rows in JSON, CSV, Parquet or Arrow"
# How files begin that get mistaken for data, what they are, and what to do.
_MISTAKEN = {
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`",
    rb"PK\x03\x04.*(_Types|mimetypeapp|xl/|docProps)": "an office file; save it as CSV or text",
    rb"PK\x03\x04|PK\x05\x06": "a zip archive; unpack it first",
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ]": "an archive; unpack it first",
    rb"\x89PNG": f"a PNG image; {_TEXT}",
    rb"\xff\xd8\xff|GIF8[79]a|RIFF....WEBP": f"an image; {_TEXT}",
    rb"%PDF-\d": "a PDF document; extract its text first",
    rb"\x80[\x02-\x05]": f"a pickle, which is never loaded; {_TEXT}",
    rb"\x93NUMPY": f"a NumPy array; {_TEXT}",
    rb"SQLite format 3\0": f"an SQLite database; {_TEXT}",
}


class TextFile:
    def __init__(self, path: Path, raw: io.BufferedReader) -> None:
        self.path, self.raw = path, raw
        self.damage: tuple[type[Exception], ...] = _DAMAGE  # what its readers raise

    def chunks(self, size: int = 1 << 18) -> Iterator[str]:
        return self._read(lambda file: file.read(size))

    def lines(self) -> Iterator[str]:
        """With their ends, all of which have become a line feed."""
        return self._read(lambda file: file.readline(LONGEST_LINE + 1))

    def refuse_mistaken(self, stream: Any) -> None:
        start = stream.peek(512)[:512]
        for magic, what in _MISTAKEN.items():
            if re.match(magic, start, re.DOTALL):
                raise InputError(f"{self.path} is {what}")

    def _from_zstd(self) -> Any:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        self.damage = (*_DAMAGE, zstd.ZstdError)
        # Large corpora are often compressed with the largest window.
        return zstd.open(self.raw, options={zstd.DecompressionParameter.window_log_max: 31})

    def _read(self, read: Callable[[io.TextIOWrapper], str]) -> Iterator[str]:
        stream: Any = self.raw
        if stream.seekable():
            stream.seek(0)
        for magic, decompress in _COMPRESSIONS.items():
            if re.match(magic, self.raw.peek(10)):
                stream = decompress(self.raw)
        if _ZSTD.match(self.raw.peek(4)):
            stream = self._from_zstd()
        self.refuse_mistaken(stream)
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
    file = TextFile(path, raw)
    try:
        with raw:
            yield file
    except file.damage as error:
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
