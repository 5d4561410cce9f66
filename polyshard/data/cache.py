"""Documents as flat files that are written once, and then mapped into every rank's memory."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shutil
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from polyshard.console import Progress
from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.core.nn.batch import IGNORE
from polyshard.data.documents import Document, Encoder
from polyshard.data.files import beside, extension
from polyshard.data.rows import place
from polyshard.data.text import open_file
from polyshard.weights import durable
from polyshard.weights.hub import expand

_VERSION = 1  # of the files, and of the rules that turn data into tokens
# `ends` and `source_ends` have a number for each document. `notes` has three for each example:
# the place of its first target, its file, and its line.
_TYPES = dict.fromkeys(["ids", "targets", "positions", "source"], "<i4")
_TYPES |= dict.fromkeys(["ends", "source_ends", "notes"], "<i8")


class Tokens:
    """All documents end to end. Examples also have targets and positions, and pairs a source."""

    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        summary = json.loads((folder / "summary.json").read_text())
        self.files = files
        self.digest: str = summary["digest"]  # of the tokens, however their files were saved
        self.empty: int = summary["empty"]
        self.given_as_ids: bool = summary["given_as_ids"]

        def mapped(name: str) -> Array:
            if (size := summary["sizes"][name]) != (folder / name).stat().st_size:
                raise ValueError(f"{name} has changed")
            return np.asarray(np.memmap(folder / name, _TYPES[name], "r") if size else ())

        self.ids, self.targets, self.positions, self.source, *rest = map(mapped, _TYPES)
        self.ends, self.source_ends, notes = rest
        self.first_targets, self._places = notes[::3], notes.reshape(-1, 3)[:, 1:]

    def place(self, example: int | np.integer[Any]) -> str:
        file, number = self._places[example]
        return place(self.files[file], number)


def tokenise(files: Sequence[Path], encoder: Encoder) -> Tokens:
    root = os.environ.get("POLYSHARD_CACHE") or Path(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "polyshard"
    )
    folder = expand(root) / _key(files, encoder)
    try:
        return Tokens(folder, files)
    except (OSError, ValueError):
        pass
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # one rank does the work, and the others wait
            try:
                return Tokens(folder, files)
            except (OSError, ValueError):
                shutil.rmtree(folder, ignore_errors=True)
            shutil.rmtree(draft := folder.with_suffix(".partial"), ignore_errors=True)
            with durable.folder(folder, draft):
                _write(draft, files, encoder)
            return Tokens(folder, files)
    except OSError as error:
        raise InputError(
            f"tokens cannot be cached in {folder.parent} ({error.strerror}); make room there, or "
            "set POLYSHARD_CACHE to another folder"
        ) from None


def _key(files: Sequence[Path], encoder: Encoder) -> str:
    spec, key = encoder.spec, hashlib.sha256()
    for path in [*files, *(beside(f, ".idx") for f in files if extension(f) == ".bin")]:
        stat = path.stat()
        key.update(
            repr((path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode()
        )
    for content in encoder.tokenizer.files.values() if encoder.tokenizer else ():
        key.update(content)
    start = spec.has_encoder and tuple(spec.shift_right(np.full(2, IGNORE)).tolist())
    rules = _VERSION, spec.vocab_size, spec.longest, spec.end_tokens, start, encoder.renames
    key.update(repr(rules).encode())
    return key.hexdigest()[:32]


def _documents(files: Sequence[Path], encoder: Encoder) -> Iterator[tuple[int, int, Document]]:
    sizes = [path.stat().st_size for path in files]
    with Progress(sum(sizes), quiet_at_first=True) as progress:
        before = 0
        for i, path in enumerate(files):
            with open_file(path) as file:
                for count, (number, document) in enumerate(encoder.documents(file)):
                    yield i, number, document
                    if count % 256 == 0 or document.continues:
                        done = before + file.raw.tell()
                        progress.show(
                            done, f"tokenising {done >> 20:,}/{progress.total >> 20:,} MiB"
                        )
            before += sizes[i]


def _write(folder: Path, files: Sequence[Path], encoder: Encoder) -> None:
    hashes = {name: hashlib.sha256() for name in _TYPES if name != "notes"}
    sizes, empty, given_as_ids = dict.fromkeys(_TYPES, 0), 0, False
    with ExitStack() as stack:
        outputs = {name: stack.enter_context((folder / name).open("wb")) for name in _TYPES}

        def append(name: str, values: Array | int) -> None:
            is_number = isinstance(values, int)
            content = (
                struct.pack("<q", values) if is_number else np.asarray(values, "<i4").tobytes()
            )
            sizes[name] += outputs[name].write(content)
            if name in hashes:
                hashes[name].update(content)

        for file, number, document in _documents(files, encoder):
            if len(document.ids) == 0:
                empty += 1
                continue
            if sizes["ids"] and bool(sizes["targets"]) != (document.targets is not None):
                raise InputError(
                    f"{place(files[file], number)}: plain text and examples with targets cannot "
                    "share a data set; keep one kind"
                )
            append("ids", document.ids)
            if not document.continues:
                append("ends", sizes["ids"] // 4)
            if document.targets is not None:
                given, counted = document.positions, np.flatnonzero(document.targets != IGNORE)
                append("targets", document.targets)
                append("positions", np.arange(len(document.ids)) if given is None else given)
                for note in (int(counted[0]) if len(counted) else -1, file, number):
                    append("notes", note)
            if document.source is not None:
                append("source", document.source)
                append("source_ends", sizes["source"] // 4)
            given_as_ids |= document.given_as_ids
    digest = hashlib.sha256(b"".join(each.digest() for each in hashes.values())).hexdigest()
    summary = {"digest": digest, "sizes": sizes, "empty": empty, "given_as_ids": given_as_ids}
    (folder / "summary.json").write_text(json.dumps(summary))
