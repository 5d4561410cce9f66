"""The grid of ranks, and this rank's groups in it."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polyshard.core.attention.choice import Attend
from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.base.devices import check_device
from polyshard.core.errors import InputError, suggest
from polyshard.core.group import Group, Solo
from polyshard.core.job import Job
from polyshard.core.registry import find_backend

# Slowest first. Tensor-parallel ranks talk most, so they are neighbours and share a host.
AXES = ("pp", "dp", "tp")
KERNEL_CHOICES = ("auto", "plain")


class Mesh:
    """A backend, its device, and this rank's group along each axis: `tp`, `pp` and `dp`."""

    # How a trainer runs its model. Meshes from `init` keep these values.
    precision = "fp32"  # of the model's tensors
    sequence = False  # between tensor-parallel regions, each rank has a share of the tokens
    zero = 0  # how much of the state replicas divide; see `Masters`
    fills_layers = True  # unless their model will name and fill their parameters

    def __init__(
        self,
        backend: Backend,
        degrees: Mapping[str, int],
        attention: str = "auto",
        world: Group | None = None,
    ) -> None:
        self.backend = backend
        self.world = world or Solo(backend, [backend.job.rank])
        self.attend = Attend(backend, attention)
        self.device = backend.device
        self.rank = backend.job.rank
        self.size = backend.job.size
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
                if len(ranks) == 1:
                    group: Group = Solo(self.backend, ranks)
                elif tuple(ranks) == self.world.ranks:
                    group = self.world
                else:
                    group = self.backend.new_group(ranks)
                if self.rank in line:
                    self._groups[key] = group
        return self._groups[key]

    def but(self, **changes: Any) -> Mesh:
        """The same ranks and groups, with other settings."""
        mesh = copy.copy(self)
        vars(mesh).update(changes)
        return mesh

    def own_tokens(self, values: Array | Tensor) -> Array | Tensor:
        """Of one value for each token, those that this rank has between tensor-parallel regions."""
        count = values.shape[0] // self.tp.size
        return (
            values[self.tp.rank * count : (self.tp.rank + 1) * count] if self.sequence else values
        )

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
    kernels: str = "auto",
) -> Mesh:
    """Start `backend` and arrange the launcher's ranks, if any, as a tp x pp x dp grid.

    `attention` forces a kernel by name; by default each call gets the best that can serve it.
    With `kernels` at "plain", only the framework's stock operations are used.
    """
    return join(backend, {"tp": tp, "pp": pp, "dp": dp}, device, attention, kernels=kernels)


def join(
    backend: str,
    degrees: Mapping[str, int],
    device: str,
    attention: str,
    job: Job | None = None,
    settings: Mapping[str, Any] | None = None,
    kernels: str = "auto",
) -> Mesh:
    """Checks that all ranks have the same degrees and `settings`, before those can cause a hang."""
    check_device(device)
    if kernels not in KERNEL_CHOICES:
        raise InputError(f"kernels is {kernels!r}; {suggest(str(kernels), KERNEL_CHOICES)}")
    plugin = find_backend(backend)
    job = job or plugin.joined() or Job.current()
    check_degrees(degrees, job)
    ops = plugin.start(job, device)
    if kernels == "plain":
        ops.use_plain_kernels()
    if job.size == 1:
        return Mesh(ops, degrees, attention)
    world, mine = ops.new_group(range(job.size)), {**degrees, **(settings or {})}
    told = world.exchange([job.local_rank, mine])
    for rank, (local_rank, theirs) in enumerate(told):
        for key in {**told[0][1], **theirs}:
            if theirs.get(key) != (first := told[0][1].get(key)):
                raise InputError(
                    f"the ranks disagree: {key} is {first!r} on rank 0 and {theirs.get(key)!r} on "
                    f"rank {rank}; give every host the same files and arguments"
                )
        if local_rank < rank % degrees["tp"]:
            raise InputError(
                f"tp is {degrees['tp']}, which puts ranks {rank - 1} and {rank} in one "
                "tensor-parallel group across two hosts; use a tp that divides each host's ranks"
            )
    return Mesh(ops, degrees, attention, world)


def check_mesh(mesh: object, function: str, place: str = "second") -> Mesh:
    if not isinstance(mesh, Mesh):
        raise InputError(f"{function} takes the mesh from polyshard.init() {place}, not {mesh!r}")
    return mesh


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
