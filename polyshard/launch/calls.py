"""Calls from rank 0 back to the process that launched it, as lines of JSON through two pipes."""

from __future__ import annotations

import json
import os
import select
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

_CALLS, _REPLIES = "calls", "replies"


@contextmanager
def answering(handle: Callable[[Any], Any]) -> Iterator[tuple[str, Callable[[float], None]]]:
    """Yield an address for `call`, and a function that waits some seconds to answer one call."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="polyshard-"))
        pipes = []
        for path in (Path(folder, _CALLS), Path(folder, _REPLIES)):
            os.mkfifo(path)
            # Open at both ends, a pipe neither waits for a rank nor ends when a rank closes it.
            pipes.append(stack.enter_context(path.open("r+b", buffering=0)))
        calls, replies = pipes
        received = bytearray()

        def wait(seconds: float) -> None:
            if select.select([calls], [], [], seconds)[0]:
                received.extend(calls.read(1 << 16))
            if received.endswith(b"\n"):
                value = json.loads(received)
                received.clear()
                replies.write(json.dumps(handle(value)).encode() + b"\n")

        yield folder, wait


def call(address: str, value: Any) -> Any:
    """Have the launching process handle `value`, and return its reply."""
    Path(address, _CALLS).write_text(json.dumps(value) + "\n")
    with Path(address, _REPLIES).open() as replies:
        return json.loads(replies.readline())
