"""Calls from rank 0 back to the process that launched it, as lines of JSON through two pipes."""

from __future__ import annotations

import json
import os
import select
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

_CALLS, _REPLIES = "calls", "replies"


@contextmanager
def answering(folder: Path, callback: Callable[[Any], Any]) -> Iterator[Callable[[float], None]]:
    """Make the pipes in `folder`. Yield a function that waits some seconds to answer one call."""
    with ExitStack() as stack:
        pipes = []
        for path in (folder / _CALLS, folder / _REPLIES):
            os.mkfifo(path)
            # Opened at both ends, a pipe neither waits for a rank nor ends when a rank closes it.
            pipes.append(stack.enter_context(path.open("r+b", buffering=0)))
        calls, replies = pipes
        received = bytearray()

        def wait(seconds: float) -> None:
            if select.select([calls], [], [], seconds)[0]:
                received.extend(calls.read(1 << 16))
            if received.endswith(b"\n"):
                value = json.loads(received)
                received.clear()
                replies.write(json.dumps(callback(value)).encode() + b"\n")

        yield wait


def call_launcher(folder: Path, value: Any) -> Any:
    """Have the launching process pass `value` to its callback, and return the reply."""
    (folder / _CALLS).write_text(json.dumps(value) + "\n")
    with (folder / _REPLIES).open() as replies:
        return json.loads(replies.readline())
