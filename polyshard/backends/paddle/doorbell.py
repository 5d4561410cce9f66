"""Waiting for peers before entering Paddle's gloo, which fails any wait longer than 30 seconds.

Paddle has no setting for that, and one pipeline stage can easily keep the next waiting for longer.
No tensor travels here.
"""

from __future__ import annotations

import socket
from collections.abc import Iterable
from typing import Any

from polyshard.core.errors import RunError
from polyshard.core.job import Job


class Doorbell:
    """A barrier without a time-out for any of the job's ranks, over a socket to each peer."""

    def __init__(self, job: Job, store: Any) -> None:
        self.rank = job.rank
        self.sockets: dict[int, socket.socket] = {}
        address = job.own_address()
        with socket.create_server((address, 0), backlog=job.size) as server:
            store.set(f"polyshard/{job.rank}", f"{address} {server.getsockname()[1]}")
            for peer in range(job.rank):
                host, port = store.get(f"polyshard/{peer}").decode().split()
                self.sockets[peer] = socket.create_connection((host, int(port)))
                self.sockets[peer].sendall(job.rank.to_bytes(4, "little"))
            for _ in range(job.rank + 1, job.size):
                link, _ = server.accept()
                self.sockets[int.from_bytes(link.recv(4, socket.MSG_WAITALL), "little")] = link
        for link in self.sockets.values():
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def meet(self, ranks: Iterable[int]) -> None:
        """Return once each of `ranks` has asked to meet this one too."""
        peers = [rank for rank in ranks if rank != self.rank]
        try:
            for peer in peers:
                self.sockets[peer].sendall(b"!")
            for peer in peers:
                if not self.sockets[peer].recv(1):
                    raise ConnectionResetError
        except ConnectionError:
            raise RunError(f"rank {peer} has left while rank {self.rank} waits for it") from None
