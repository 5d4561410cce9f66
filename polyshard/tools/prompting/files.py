"""The prompts of --data. One pass checks every row, and keeps the ids on disk for the ranks."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from polyshard.console import log
from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.core.job import Job
from polyshard.data.columns import Columns
from polyshard.data.config import DataConfig
from polyshard.data.files import Files, find_files
from polyshard.data.preview import inventory, shown_prompt
from polyshard.data.prompt_files import check_none_hidden, fitting_renames, prompt_rows
from polyshard.data.prompt_rows import Form, PromptReader
from polyshard.data.tally import located, remarks
from polyshard.tools.prompting.prompts import Prompts
from polyshard.tools.prompting.request import Request
from polyshard.weights.checkpoints.reading import Checkpoint
from polyshard.weights.sources.store import Store

_LOG_SECONDS = 5
_ONE_SPLIT = "of a folder's splits only one is read; to answer an ignored file, name it as --data"


@dataclass(frozen=True)
class Spool:
    """A file of prompts that is read one at a time. Each is its length and its ids, as int32."""

    path: Path

    def __iter__(self) -> Iterator[Array]:
        with self.path.open("rb") as file:
            while length := file.read(4):
                ids = file.read(4 * int.from_bytes(length, "little"))
                yield np.frombuffer(ids, "<i4").astype(np.int64)

    @staticmethod
    def entry(ids: Array) -> bytes:
        return np.append(len(ids), ids).astype("<i4").tobytes()


def file_prompts(
    request: Request,
    store: Store,
    reader: PromptReader,
    check: Callable[[Array, str], object],
    spool: Spool,
    data: DataConfig,
) -> Prompts:
    """Read and `check` the prompt of each row of `data`, and write them all to `spool`."""
    found = [find_files([path], "validation") for path in data.path]  # a repeat is answered again
    used = [path for each in found for path in each.used]
    files = Files(used, [path for each in found for path in each.ignored if path not in used])
    # A run's prompts are read as its training rows were.
    training = (store.training or {}) if isinstance(store, Checkpoint) else {}
    trained = training.get("config", {}).get("data", {})
    renames = data.columns or fitting_renames(used[0], trained.get("columns") or {})
    learned_chats = training.get("has_chats") if trained else False  # older runs do not say
    if learned_chats and len(trained["path"]) > 1:  # some of its files may have been plain text
        learned_chats = None
    splits = data.split_special_tokens or bool(trained.get("split_special_tokens"))
    as_trained = bool(training.get("has_prompts"))
    reader = replace(
        reader, split_special_tokens=splits, learned_chats=learned_chats, is_for_training=as_trained
    )
    rows = partial(
        prompt_rows,
        renames=renames,
        end_tokens=reader.spec.end_tokens,
        as_chats=reader.as_chats,
        as_trained=as_trained,
        media=reader.media,
    )
    forms, digest, logged = bytearray(), hashlib.sha256(), time.monotonic()
    with spool.path.open("wb") as file:
        for prompt in reader.prompts(used, rows):
            check(prompt.ids, prompt.name)
            entry = Spool.entry(prompt.ids)
            file.write(entry)
            digest.update(entry)
            forms.append(prompt.form)
            if time.monotonic() > logged + _LOG_SECONDS and Job.current().rank == 0:
                log(f"checked {len(forms):,} rows")
                logged = time.monotonic()

    name, tally = ", ".join(data.path), reader.tally
    if not forms:
        raise InputError(f"{name} has no rows; give one or more")
    if data.columns and not tally.columns:
        raise InputError(f"--column has no effect, since {name} has no columns; leave it out")
    with located(used[-1], 0):
        Columns(data.columns, tally).check_all_seen()
        check_none_hidden(renames, tally)
    if request.system is not None and not reader.has_used_system:
        raise InputError(
            f"--system has no effect, since each row of {name} has its own; leave it out"
        )
    if request.chat_template and Form.CHAT not in forms:
        raise InputError(f"--chat-template has no effect, since {name} has no chats; add --chat")
    notes = "\n  ".join(
        [
            f"data: {len(forms):,} {'chat' if set(forms) == {Form.CHAT} else 'prompt'}(s)",
            *inventory(files, tally.columns),
            *([_ONE_SPLIT] if files.ignored else []),
            *remarks(tally.notes, used),
        ]
    ).replace("data.split_special_tokens=true", "--split-special-tokens")
    digest.update(forms)
    summary = f"{notes}\n  {shown_prompt(next(iter(spool)), reader.tokenizer)}"
    return Prompts(spool, forms, summary, digest.hexdigest()[:16])
