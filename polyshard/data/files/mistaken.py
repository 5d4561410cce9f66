"""Files that get mistaken for data, and what to do about each."""

from __future__ import annotations

import io
import re
from pathlib import Path

from polyshard.core.errors import InputError

_TEXT = "give text, or rows in JSON, CSV, Parquet or Arrow"
# How each kind of file begins, what it is, and what to do.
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


def refuse_mistaken(path: Path, stream: io.BufferedReader) -> None:
    """Refuse a file whose first bytes show that it is not data, such as an archive or an image."""
    start = stream.peek(512)[:512]
    for magic, what in _MISTAKEN.items():
        if re.match(magic, start, re.DOTALL):
            raise InputError(f"{path} is {what}")
