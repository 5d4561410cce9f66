"""Reading text as people save it: UTF-8 or UTF-16, compressed or not, with any line ending."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from polyshard.core.errors import InputError
from polyshard.data.files.compression import check_stream, decompressed
from polyshard.data.files.mistaken import refuse_mistaken

LONGEST_LINE = 1 << 25  # characters
TOO_LONG = (
    f"is longer than the limit of {LONGEST_LINE:,} characters; write one row a line, as pandas "
    'does with orient="records" and lines=True, or save so long a text as a .txt file'
)
NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # undecodable bytes are read as surrogates


class TextFile:
    """An open file, whose text is decompressed and decoded from the start at each reading."""

    def __init__(self, path: Path, raw: io.BufferedReader) -> None:
        self.path, self.raw = path, raw

    def chunks(self, size: int = 1 << 18) -> Iterator[str]:
        """Yield the text in pieces. Every kind of line ending has become a line feed."""
        errors = "surrogateescape" if "utf-8" in self._encoding else "surrogatepass"
        file = io.TextIOWrapper(decompressed(self._rewound()), self._encoding, errors)
        line = 1
        try:
            while text := file.read(size):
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

    def lines(self) -> Iterator[str]:
        """Yield the lines with their ends."""
        begun = ""  # the start of a line that the next chunk continues
        number = 1
        for chunk in self.chunks():
            lines = io.StringIO(chunk).readlines()
            lines[0] = begun + lines[0]
            if len(lines[0]) > LONGEST_LINE:
                raise InputError(f"{self.path}, line {number}: {TOO_LONG}")
            begun = "" if chunk.endswith("\n") else lines.pop()
            number += len(lines)
            yield from lines
        if begun:
            yield begun

    @cached_property
    def _encoding(self) -> str:
        """Check the file, once for all readings, and find the encoding of its text."""
        refuse_mistaken(self.path, self.raw)
        check_stream(self.path, self._rewound())
        stream = decompressed(self._rewound())
        refuse_mistaken(self.path, stream)
        return json.detect_encoding(stream.peek(4)[:4])

    def _rewound(self) -> io.BufferedReader:
        if self.raw.seekable():  # a config may come through a pipe
            self.raw.seek(0)
        return self.raw


@contextmanager
def open_file(path: Path) -> Iterator[TextFile]:
    """Open a file, and report any failure to read it as an `InputError`."""
    try:
        # Without a name, xopen goes by the content. Browsers unpack a .gz and keep its name.
        raw = os.fdopen(os.open(path, os.O_RDONLY), "rb")
    except FileNotFoundError:
        raise InputError(f"{path} does not exist; paths are relative to {Path.cwd()}") from None
    except OSError as error:
        raise InputError(
            f"{path} cannot be read ({error.strerror}); name a readable file"
        ) from None
    try:
        with raw:
            yield TextFile(path, raw)
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} is damaged or cut short ({error}); copy it again") from None
