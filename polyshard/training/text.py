"""Reading text as people save it: UTF-8 or UTF-16, with or without a BOM, with any line ending."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from pathlib import Path

from polyshard.core.errors import InputError


def read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            start = raw.read(2)
        wide = start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if wide else "utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise InputError(f"{path}, line {number}: has NUL bytes; save it as UTF-8 text")
                yield line
    except FileNotFoundError:
        raise InputError(f"{path} does not exist; paths are relative to {Path.cwd()}") from None
    except OSError as error:
        raise InputError(
            f"{path} cannot be read ({error.strerror}); name a readable file"
        ) from None
    except UnicodeError:
        raise InputError(f"{path} is neither UTF-8 nor UTF-16 text; save it as UTF-8") from None
