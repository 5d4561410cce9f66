"""Real ranks that outlive a test, since they start slowly.

`ranks.run("tp=2,pp=2", function, *args)` calls `function(mesh, *args)` on every rank of a
launched job, and returns the results in rank order. This file also starts and runs that job.
"""

import functools
import gc
import itertools
import math
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import Client, Connection
from pathlib import Path

import polyshard
from polyshard.core.parallel.layout import Layout
from polyshard.launch.launcher import launch

TIMEOUT = 180
DEVICE = os.environ.get("POLYSHARD_DEVICE", "cpu")
_first_meshes = {}  # in a rank, the mesh that each backend was started with


class Ranks(ExitStack):
    """One backend's running jobs, one for each number of ranks."""

    def __init__(self, backend):
        super().__init__()
        self.backend = backend
        self.jobs = {}
        self.callback(lambda: [job.close() for job in self.jobs.values()])

    def run(self, layout, function, *args):
        """Call `function(mesh, *args)` on each rank of `layout`, and return their results."""
        size = math.prod(n for axis, n in degrees(layout).items() if axis != "ep")
        if size == 1:
            return [function(_mesh(self.backend, layout), *args)]
        job = self.jobs.pop(size, None) or _Job(size)
        try:
            results = job.call((self.backend, layout, function, args))
        except BaseException:
            job.close()
            raise
        self.jobs[size] = job
        return results


def degrees(layout):
    """Parse a layout such as "tp=2,pp=2" into its degree along each axis."""
    return {axis: int(n) for axis, n in (item.split("=") for item in layout.split(","))}


class _Job:
    def __init__(self, size):
        self.folder = tempfile.TemporaryDirectory()
        address = f"{self.folder.name}/socket"
        self.log = Path(self.folder.name) / "log"
        command = sys.executable, __file__, address, str(size)
        with socket.socket(socket.AF_UNIX) as server, self.log.open("w") as log:
            server.bind(address)
            server.listen(size)
            server.settimeout(TIMEOUT)
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
            try:
                links = [Connection(server.accept()[0].detach()) for _ in range(size)]
            except TimeoutError:
                output = self.log.read_text()
                self.close()
                raise AssertionError(f"the ranks did not start\n{output}") from None
        _, self.pids, self.links = zip(*sorted((*x.recv(), x) for x in links), strict=True)

    def call(self, task):
        deadline = time.monotonic() + TIMEOUT
        self._signal(signal.SIGCONT)
        for link in self.links:
            link.send(task)
        try:
            results = [self._result(link, deadline) for link in self.links]
        except (EOFError, ConnectionError):
            self.process.wait(TIMEOUT)
            raise AssertionError(self.log.read_text()) from None
        if DEVICE == "cpu":  # gloo's threads would go on polling, with up to a fifth of a core
            self._signal(signal.SIGSTOP)
        return results

    def _signal(self, number):
        if self.process.poll() is None:  # or the ranks' ids may be other processes' by now
            for pid in self.pids:
                os.kill(pid, number)

    def _result(self, link, deadline):
        assert link.poll(deadline - time.monotonic()), f"the ranks hang\n{self.log.read_text()}"
        return link.recv()

    def close(self):
        self.process.communicate(timeout=TIMEOUT)
        self.folder.cleanup()


@functools.cache
def _mesh(backend, layout):
    """Return this rank's mesh for a layout.

    A job's layouts share their groups, since each of gloo's has a thread that never rests.
    """
    first = _first_meshes.get(backend)
    if first is None or first.size == 1:
        _first_meshes[backend] = polyshard.init(backend, device=DEVICE, **degrees(layout))
        return _first_meshes[backend]
    return replace(first, layout=Layout(**degrees(layout)), layer_numbers=itertools.count())


def _launch(address, size):
    """Start the ranks, and end them when our input closes, as it also does if the tests crash."""

    def wait(seconds):
        if select.select([sys.stdin], [], [], seconds)[0]:
            sys.exit()

    launch([__file__, address], int(size), wait=wait)


def _serve(address):
    with Client(address) as link:
        link.send((int(os.environ["RANK"]), os.getpid()))
        while True:
            backend, layout, function, args = link.recv()
            link.send(function(_mesh(backend, layout), *args))
            gc.collect()
            gc.freeze()  # or later collections would walk the framework's objects again


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])
    (_launch if sys.argv[2:] else _serve)(*sys.argv[1:])
