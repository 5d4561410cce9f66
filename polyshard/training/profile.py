"""A trace of some steps, in the Chrome format that Perfetto opens."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from polyshard.core.parallel.mesh import Mesh

_HEADER = {"otherData": {"writer": "polyshard"}, "displayTimeUnit": "ms"}


def is_our_trace(path: Path) -> bool:
    """Return whether Polyshard wrote the file at `path`, so that a new trace may replace it."""
    opening = json.dumps(_HEADER)[:-1].encode()
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(opening)) == opening
    return False


class Profile(ExitStack):
    """A recording of every rank's spans, and of rank 0's operators if its framework can do that."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.clock_offset = time.time_ns() - time.perf_counter_ns()
        name = f"rank {mesh.rank} (stage {mesh.pp.rank}, shard {mesh.tp.rank})"
        self.place = {"pid": mesh.rank, "tid": 0}
        self.events = [{"ph": "M", "name": "process_name", "args": {"name": name}} | self.place]
        self.operators = (
            self.enter_context(mesh.backend.record_operators()) if mesh.rank == 0 else []
        )

    @contextmanager
    def span(self, name: str, details: dict[str, Any]) -> Iterator[None]:
        """Record the time that the body takes as one event."""
        start = self._now()
        yield
        times = {"ts": start, "dur": self._now() - start}
        self.events.append({"ph": "X", "name": name, "args": details} | times | self.place)

    def finish(self) -> bytes:
        """Stop recording, and return the trace, which is whole on rank 0. Every rank calls this."""
        self.close()
        events = [event for own in self.mesh.world.exchange(self.events) for event in own]
        threads: dict[Any, int] = {}
        for event in self.operators:  # as further threads of rank 0
            thread = threads.setdefault((event["pid"], event["tid"]), len(threads) + 1)
            events.append(event | {"pid": 0, "tid": thread})
        first = min((event["ts"] for event in events if "ts" in event), default=0)
        events = [event | {"ts": event.get("ts", first) - first} for event in events]
        return json.dumps(_HEADER | {"traceEvents": events}).encode()

    def _now(self) -> int:
        """Return the microseconds since 1970, so that ranks agree as well as their clocks do."""
        return (self.clock_offset + time.perf_counter_ns()) // 1000
