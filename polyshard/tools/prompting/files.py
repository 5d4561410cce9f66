"""The prompts of --data. One pass checks every row, and keeps the ids on disk for the ranks."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from polyshard.console import log
from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.core.job import Job
from polyshard.data.columns import Columns
from polyshard.data.config import DataConfig
from polyshard.data.files import find_files
from polyshard.data.preview import inventory, shown_prompt
from polyshard.data.prompt_files import check_none_hidden, fitting_renames, prompt_rows
from polyshard.data.prompt_rows import PromptReader
from polyshard.data.tally import located, remarks
from polyshard.models import Spec
from polyshard.tokenization.tokenizer import Tokenizer
from polyshard.tools.prompting.prompts import Check, Prompts
from polyshard.tools.prompting.request import Request
from polyshard.weights.checkpoints.reading import Checkpoint
from polyshard.weights.sources.store import Store

_LOG_SECONDS = 5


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
    spec: Spec,
    tokenizer: Tokenizer | None,
    check: Check,
    spool: Spool,
    data: DataConfig,
) -> Prompts:
    """Read and `check` the prompt of each row of `data`, and write them all to `spool`."""
    files = find_files(data.path, "validation")
    # A run's prompts are read as its training rows were.
    training = (store.training or {}) if isinstance(store, Checkpoint) else {}
    trained = training.get("config", {}).get("data", {})
    renames = data.columns or fitting_renames(files.used[0], trained.get("columns") or {})
    reader = PromptReader(
        spec,
        tokenizer,
        as_chats=request.chat or request.system is not None,
        system=request.system,
        split_special_tokens=data.split_special_tokens or bool(trained.get("split_special_tokens")),
    )
    rows = partial(prompt_rows, renames=renames, end_tokens=spec.end_tokens)
    count, has_chats, digest, logged = 0, False, hashlib.sha256(), time.monotonic()
    with spool.path.open("wb") as file:
        for prompt in reader.prompts(files.used, rows):
            check(prompt.ids, prompt.name)
            entry = Spool.entry(prompt.ids)
            file.write(entry)
            digest.update(entry)
            count, has_chats = count + 1, has_chats or prompt.is_chat
            if time.monotonic() > logged + _LOG_SECONDS and Job.current().rank == 0:
                log(f"checked {count:,} rows")
                logged = time.monotonic()

    name, tally = ", ".join(data.path), reader.tally
    if not count:
        raise InputError(f"{name} has no rows; give one or more")
    if data.columns and not tally.columns:
        raise InputError(f"--column has no effect, since {name} has no columns; leave it out")
    with located(files.used[-1], 0):
        Columns(data.columns, tally).check_all_seen()
        check_none_hidden(renames, tally)
    if request.system is not None and not reader.has_used_system:
        raise InputError(
            f"--system has no effect, since each row of {name} has its own; leave it out"
        )
    if request.chat_template and not has_chats:
        raise InputError(f"--chat-template has no effect, since {name} has no chats; add --chat")
    summary = [
        f"data: {count:,} {'chat' if has_chats else 'prompt'}(s)",
        *inventory(files, tally.columns),
        *remarks(tally.notes, files.used),
        shown_prompt(next(iter(spool)), tokenizer),
    ]
    return Prompts(
        spool, count, has_chats or request.chat, "\n  ".join(summary), digest.hexdigest()[:16]
    )
