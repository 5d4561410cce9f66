"""The division of a run: the axes of parallelism, what each is for, and their degrees."""

import math
from dataclasses import dataclass

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.core.job import Job

# Slowest first. Tensor-parallel ranks talk most, so they are neighbours and share a host.
AXES = ("pp", "dp", "cp", "tp")

# Code that needs ranks for a purpose names the purpose. A new axis joins those that it serves.
BATCH_AXES = ("dp",)  # along these, each rank takes its own samples of a step
REPLICA_AXES = ("dp", "cp")  # along these, ranks have the same weights and see different tokens

# Expert parallelism adds no ranks. Of the replicas, neighbours along "ep" divide the experts, and
# those along "edp" hold the same ones.
EXPERT_AXES = ("edp", "ep")


@dataclass(frozen=True)
class Layout:
    """The degree of each kind of parallelism."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    cp: int = 1  # context parallelism; see `context.py`
    ep: int = 1
    sequence: bool = False  # sequence parallelism: tp also divides the tokens between its regions
    zero: int = 0  # the ZeRO level; see `zero.py`

    def __post_init__(self) -> None:
        for axis, degree in (self.degrees | {"ep": self.ep}).items():
            if not isinstance(degree, int | np.integer) or degree < 1:
                raise InputError(f"{axis} is {degree!r}; it must be a whole number, 1 or more")
            object.__setattr__(self, axis, int(degree))
        if self.replicas % self.ep:
            step = self.ep // math.gcd(self.ep, self.cp)
            raise InputError(
                f"ep is {self.ep} and dp is {self.dp}, but experts are divided among the dp x cp "
                f"= {self.replicas} replicas; use a dp that makes those a multiple of ep, such as "
                f"{self.dp + -self.dp % step}"
            )

    @property
    def degrees(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if name in AXES}

    @property
    def shown(self) -> dict[str, int]:
        """The degrees that a message names."""
        rare = {"cp": self.cp, "ep": self.ep}
        return {"tp": self.tp, "pp": self.pp, "dp": self.dp} | {
            axis: degree for axis, degree in rare.items() if degree > 1
        }

    @property
    def size(self) -> int:
        return math.prod(self.degrees.values())

    @property
    def replicas(self) -> int:
        return math.prod(self.degrees[axis] for axis in REPLICA_AXES)

    @property
    def grid(self) -> Array:
        """The ranks, with a dimension for each of `AXES`."""
        return np.arange(self.size).reshape([self.degrees[axis] for axis in AXES])

    def lines(self, *axes: str) -> Array:
        """Return a row for each set of ranks that differ along `axes` only."""
        if axes == ("ep",):
            return self.lines(*REPLICA_AXES).reshape(-1, self.ep)
        if axes == ("edp",):
            folded = self.lines(*REPLICA_AXES).reshape(-1, self.replicas // self.ep, self.ep)
            return folded.swapaxes(1, 2).reshape(-1, folded.shape[1])
        moved = np.moveaxis(self.grid, [AXES.index(axis) for axis in axes], range(-len(axes), 0))
        return moved.reshape(-1, math.prod(self.degrees[axis] for axis in axes))

    def rank_at(self, **positions: int) -> int:
        """Return the first rank that has those positions along those axes."""
        return int(self.grid[tuple(positions.get(axis, 0) for axis in AXES)])

    def check(self, job: Job) -> None:
        if self.size != job.size:
            product = " x ".join(
                f"{axis}={degree}" for axis, degree in self.shown.items() if axis in AXES
            )
            raise InputError(
                f"{product} needs {self.size} rank(s) and this job has {job.size}; start it with "
                f"`polyshard launch --nproc {self.size}`, or choose degrees whose product is "
                f"{job.size}"
            )
