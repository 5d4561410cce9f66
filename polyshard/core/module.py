"""Layers that are written once and are native modules of whichever framework builds them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from polyshard.core import addressed
from polyshard.core.backend import Array, Shape, Tensor
from polyshard.core.errors import InputError
from polyshard.core.mesh import Mesh
from polyshard.core.sharding import Piece, Sharding, Split


class Module:
    """`Layer(mesh, ...)` is an instance of both `Layer` and the backend's module class."""

    training: bool
    weight: Tensor

    def __new__(cls, mesh: Mesh | None = None, *args: Any, **kwargs: Any) -> Any:
        if hasattr(cls, "_neutral"):  # native already, as in a deep copy
            return object.__new__(cls)
        if not isinstance(mesh, Mesh):
            raise InputError(
                f"{cls.__name__} takes the mesh from polyshard.init() first, not {mesh!r}"
            )
        neutral: type = cls
        return object.__new__(_native(neutral, mesh.backend.Module))

    def __init__(self, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.ops = mesh.backend
        self.shardings: dict[str, Sharding] = {}

    if TYPE_CHECKING:  # the native base class supplies these

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

        def eval(self) -> Any: ...

    def declare(self, name: str, sharding: Sharding) -> Tensor:
        """This rank's share of a parameter, for the caller to store as `self.<name>`."""
        self.shardings[name] = sharding
        tensor = self.ops.parameter(sharding.local_shape(self.mesh.tp.rank))
        if self.mesh.fills_layers:
            # A layer in a user's module cannot know its path. Its address is its turn instead.
            path = f"stage{self.mesh.pp.rank}.{next(self.mesh.layer_numbers)}.layer.{name}"
            Parameter(self.mesh, path, tensor, sharding).initialise(seed=0)
        return tensor

    def declare_copy(self, name: str, shape: Shape, *, mean: float = 0, std: float = 0) -> Tensor:
        """A parameter that every tensor-parallel rank holds whole."""
        whole = Split.copies(shape[0], self.mesh.tp.size)
        return self.declare(name, Sharding(shape, 0, (whole,), mean=mean, std=std))

    def walk(self, path: str) -> Iterator[tuple[str, Module]]:
        """This module, known as `path`, and all beneath it."""
        yield path, self
        for name, child in self.ops.children(self):
            if isinstance(child, Module):
                yield from child.walk(f"{path}.{name}")


class Container(Module):
    """An inner node of a dotted path, such as `layers` in `model.layers.3`."""

    def __getitem__(self, index: int) -> Any:
        return getattr(self, str(index))

    def __iter__(self) -> Iterator[Any]:
        return (child for _, child in self.ops.children(self))


@dataclass(frozen=True)
class Parameter:
    """A native parameter with its declaration."""

    mesh: Mesh
    name: str
    tensor: Tensor
    sharding: Sharding
    stages: tuple[int, ...] = ()  # the pipeline stages that each hold a copy, if several do

    @property
    def pieces(self) -> list[Piece]:
        return self.sharding.pieces(self.name, self.mesh.tp.rank)

    def fill(self, read: Callable[[Piece], Array]) -> None:
        values = self.sharding.assemble(self.name, self.mesh.tp.rank, read)
        self.mesh.backend.assign(self.tensor, values)

    def initialise(self, seed: int) -> None:
        mean, std = self.sharding.mean, self.sharding.std

        def draw(piece: Piece) -> Array:
            if std == 0:
                return np.array(mean)
            return mean + std * addressed.normal(
                addressed.key(seed, piece.name), piece.shape, piece.index
            )

        self.fill(draw)


@functools.cache
def _native(neutral: type, base: type) -> type:
    namespace = {"_neutral": neutral, "__module__": neutral.__module__, "__doc__": neutral.__doc__}
    return type(neutral.__name__, (neutral, base), namespace)
