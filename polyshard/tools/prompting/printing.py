"""Printing samples in the order of their prompts, each as soon as its turn has come."""

from __future__ import annotations

import json
import signal
import sys
import time
from collections.abc import Collection, Iterable, Iterator

from polyshard.console import Progress, log, plain
from polyshard.core.errors import RunError
from polyshard.generation.decoding import Token
from polyshard.generation.records import Record, Records
from polyshard.generation.text import GrowingText
from polyshard.launch.failure import Stopped
from polyshard.launch.rank_guards import StopRequest
from polyshard.storage import durable


def print_as_it_grows(tokens: Iterable[Token], records: Records) -> Iterator[Record]:
    """Print the first unfinished text as it grows, and yield each record once it is printed."""
    assert records.endings is not None
    growing = None
    fed = shown = 0  # how many of its tokens `growing` has, and how many characters are printed
    for token in tokens:
        records.add(token)
        for record in records.due():
            _write(f"{(record.text or '')[shown:]}\n")
            growing, fed, shown = None, 0, 0
            yield record
        if current := records.held.get(records.turn):
            growing = growing or GrowingText(records.endings.speller(current.row))
            text = "".join(map(growing.add, current.ids[fed:]))
            _write(text)
            fed, shown = len(current.ids), shown + len(text)


def print_as_json(
    tokens: Iterable[Token], records: Records, keys: Collection[str] | None
) -> Iterator[Record]:
    """Print a line with those `keys` of each record, or with all, and then yield the record."""
    for token in tokens:
        records.add(token)
        for record in records.due():
            _write(json.dumps({key: record[key] for key in keys or record}) + "\n")
            yield record


def print_with_progress(
    tokens: Iterable[Token], records: Records, total: int, *, as_json: bool
) -> None:
    """Print each of `total` samples once it is whole, and show how far the work has come."""
    count = done = cut = 0  # tokens, finished samples, and those of them that reached their limit
    start = time.monotonic()

    def speed() -> str:
        return f"{count / max(time.monotonic() - start, 1e-9):,.1f} tokens/s"

    with Progress(total, quiet_at_first=True) as progress:
        for token in tokens:
            records.add(token)
            count += 1
            if not token.finish:
                continue
            done, cut = done + 1, cut + (token.finish == "length")
            progress.show(done, f"sample {done:,}/{total:,}, {speed()}")
            for record in records.due():
                with progress.hidden():
                    _write(f"{json.dumps(record) if as_json else record.text}\n")
    log(
        f"{total:,} sample(s), of which {cut:,} reached the limit on length: {count:,} tokens in "
        f"{time.monotonic() - start:,.1f} s, {speed()}"
    )


def _write(text: str) -> None:
    """Print all of a text, even if a signal asks for a stop meanwhile."""
    out = sys.stdout
    data = (plain(text) if out.isatty() else text).encode(out.encoding, "backslashreplace")
    with StopRequest() as stop:
        try:
            while data:  # without a buffer, as on a rank, a signal cuts a write short
                data = data[out.buffer.write(data) :]
            out.buffer.flush()
        except BrokenPipeError:  # the reader has had enough, as `head` does
            raise Stopped(signal.SIGPIPE) from None
        except OSError as error:
            raise RunError(f"the samples cannot be written {durable.remedy(error)}") from None
    if stop.signal:
        raise Stopped(stop.signal)
