"""The grid of ranks, and this rank's groups in it."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from polyshard.core.attention.choice import Attend
from polyshard.core.backend import Backend
from polyshard.core.errors import InputError, suggest
from polyshard.core.group import Group, Solo
from polyshard.core.job import Job
from polyshard.core.registry import find_backend

# Slowest first. Tensor-parallel ranks talk most, so they are neighbours and share a host.
AXES = ("pp", "dp", "tp")
DEVICES = ("auto", "cpu", "cuda")


class Mesh:
    """A backend, its device, and this rank's group along each axis: `tp`, `pp` and `dp`."""

    def __init__(
        self, backend: Backend, degrees: Mapping[str, int], attention: str = "auto"
    ) -> None:
        self.backend = backend
        self.attend = Attend(backend, attention)
        self.device = backend.device
        self.rank = backend.job.rank
        self.size = backend.job.size
        self.fills_layers = True
        self.layer_numbers = itertools.count()
        self._grid = np.arange(self.size).reshape([degrees[axis] for axis in AXES])
        self._groups: dict[tuple[str, tuple[int, ...]], Group] = {}
        self.pp, self.dp, self.tp = (self.group(axis, range(degrees[axis])) for axis in AXES)

    def group(self, axis: str, positions: Sequence[int]) -> Group:
        """The ranks at `positions` on this rank's line along `axis`.

        Every rank of the job must ask for the same groups in the same order, member or not.
        """
        key = axis, tuple(positions)
        if key not in self._groups:
            dim = AXES.index(axis)
            for line in np.moveaxis(self._grid, dim, -1).reshape(-1, self._grid.shape[dim]):
                ranks = [int(line[position]) for position in positions]
                group = (
                    Solo(self.backend, ranks) if len(ranks) == 1 else self.backend.new_group(ranks)
                )
                if self.rank in line:
                    self._groups[key] = group
        return self._groups[key]

    def unfilled(self) -> Mesh:
        """This mesh, for layers whose parameters their model will name and fill."""
        mesh = copy.copy(self)
        mesh.fills_layers = False
        return mesh

    def __deepcopy__(self, memo: object) -> Mesh:
        return self

    def __repr__(self) -> str:
        return (
            f"Mesh({self.backend.name}, {self.device}, rank={self.rank}, "
            f"tp={self.tp.size}, pp={self.pp.size}, dp={self.dp.size})"
        )


def init(
    backend: str = "torch",
    *,
    tp: int = 1,
    pp: int = 1,
    dp: int = 1,
    device: str = "auto",
    attention: str = "auto",
) -> Mesh:
    """Start `backend` and arrange the launcher's ranks, if any, as a tp x pp x dp grid.

    `attention` forces a kernel by name; by default each call gets the best that can serve it.
    """
    degrees = {"tp": tp, "pp": pp, "dp": dp}
    if device not in DEVICES:
        raise InputError(f"unknown device {device!r}; {suggest(str(device), DEVICES)}")
    plugin, job = find_backend(backend), Job.current()
    check_degrees(degrees, job)
    return Mesh(plugin.start(job, device), degrees, attention)


def check_degrees(degrees: Mapping[str, int], job: Job) -> None:
    for axis, degree in degrees.items():
        if not isinstance(degree, int) or degree < 1:
            raise InputError(f"{axis} is {degree!r}; it must be a whole number, 1 or more")
    ranks = math.prod(degrees.values())
    if ranks != job.size:
        layout = " x ".join(f"{axis}={degree}" for axis, degree in degrees.items())
        raise InputError(
            f"{layout} needs {ranks} rank(s) and this job has {job.size}; start it with "
            f"`polyshard launch --nproc {ranks}`, or choose degrees whose product is {job.size}"
        )
