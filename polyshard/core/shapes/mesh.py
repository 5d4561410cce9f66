"""Meshes without a framework, on which a model declares its parameters and allocates nothing.

Building on one checks a layout, and shows what any rank would hold, before a process starts.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from polyshard.core.backend import Backend, Shape
from polyshard.core.group import Group, Solo
from polyshard.core.job import Job
from polyshard.core.parallel.mesh import Mesh


def blueprint(degrees: Mapping[str, int] | None = None, rank: int = 0) -> Mesh:
    degrees = {"tp": 1, "pp": 1, "dp": 1, **(degrees or {})}
    backend = Blueprint(Job(rank=rank, size=math.prod(degrees.values())))
    return Mesh(cast(Backend, backend), degrees)


class Blueprint:
    """The few parts of the contract that constructors use. A parameter is only its shape."""

    name = "blueprint"
    device = "none"
    # Constructors pick one, and do not call it.
    gelu = gelu_tanh = relu = silu = swiglu = cast(Any, None)

    class Module:
        pass

    def __init__(self, job: Job) -> None:
        self.job = job

    def new_group(self, ranks: Sequence[int]) -> Group:
        return Solo(cast(Backend, self), ranks)

    def attention_kernels(self) -> Sequence[Any]:
        return ()

    def parameter(self, shape: Shape, precision: str) -> Shape:
        return shape

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        return [item for item in vars(module).items() if isinstance(item[1], self.Module)]
