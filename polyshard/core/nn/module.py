"""Layers that are written once and are native modules of whichever framework builds them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from polyshard.core.backend import Array, Backend, Shape, Tensor
from polyshard.core.base import addressed
from polyshard.core.errors import InputError
from polyshard.core.parallel.mesh import Mesh, check_mesh
from polyshard.core.parallel.sharding import Piece, Sharding, Split

_SLAB = 1 << 22  # values


class Module:
    """`Layer(mesh, ...)` is an instance of both `Layer` and the backend's module class."""

    training: bool
    weight: Tensor

    def __new__(cls, mesh: Mesh | None = None, *args: Any, **kwargs: Any) -> Any:
        if hasattr(cls, "_neutral"):  # native already, as in a deep copy
            return object.__new__(cls)
        neutral: type = cls
        base = check_mesh(mesh, cls.__name__, "first").backend.Module
        return object.__new__(_native(neutral, base))

    def __init__(self, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.ops = mesh.backend
        self.shardings: dict[str, Sharding] = {}

    if TYPE_CHECKING:  # the native base class supplies these

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

        def eval(self) -> Any: ...

        def named_parameters(self) -> Iterator[tuple[str, Tensor]]: ...

    def declare(self, name: str, sharding: Sharding) -> Tensor:
        """This rank's share of a parameter, for the caller to store as `self.<name>`."""
        self.shardings[name] = sharding
        tensor = self.ops.parameter(sharding.local_shape(self.mesh.tp.rank), self.mesh.precision)
        if self.mesh.fills_layers:
            # A layer in a user's module cannot know its path. Its address is its turn instead.
            path = f"stage{self.mesh.pp.rank}.{next(self.mesh.layer_numbers)}.layer.{name}"
            Parameter(self.mesh, path, tensor, sharding).initialise(seed=0)
        return tensor

    def declare_copy(self, name: str, shape: Shape, *, mean: float = 0, std: float = 0) -> Tensor:
        """A parameter that every tensor-parallel rank holds whole."""
        whole = Split.copies(shape[0], self.mesh.tp.size)
        return self.declare(name, Sharding(shape, 0, (whole,), mean=mean, std=std))


def walk(ops: Backend, module: Any, path: str) -> Iterator[tuple[str, Module]]:
    """Also looks inside modules that a user has wrapped around ours."""
    if isinstance(module, Module):
        yield path, module
    for name, child in ops.children(module):
        yield from walk(ops, child, f"{path}.{name}")


class Container(Module):
    """An inner node of a dotted path, such as `model` in `model.norm`."""


class Layers(Container):
    """Numbered modules. An index counts over the whole model; the rest, over this stage."""

    def __init__(self, mesh: Mesh, total: int) -> None:
        super().__init__(mesh)
        self.total = total

    def __getitem__(self, index: int | slice) -> Any:
        held, chosen = dict(self.ops.children(self)), range(self.total)[index]
        if isinstance(chosen, range):
            return [held[str(i)] for i in chosen if str(i) in held]
        if str(chosen) not in held:
            raise IndexError(f"layer {chosen} is on another stage; this one has {', '.join(held)}")
        return held[str(chosen)]

    def __iter__(self) -> Iterator[Any]:
        yield from self[:]

    def __len__(self) -> int:
        return len(self[:])


@dataclass(frozen=True)
class Parameter:
    """A native parameter, or a tensor laid out like it, with its declaration."""

    mesh: Mesh
    name: str
    tensor: Tensor
    sharding: Sharding
    stages: tuple[int, ...] = ()  # the pipeline ranks that each hold a copy, if several do
    rows: range | None = None  # if `tensor` holds only these, and perhaps padding after them

    @functools.cached_property
    def shape(self) -> Shape:
        """Of this tensor-parallel rank's part."""
        return self.sharding.local_shape(self.mesh.tp.rank)

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def on_first_stage(self) -> bool:
        return not self.stages or self.stages[0] == self.mesh.pp.rank

    @property
    def pieces(self) -> list[Piece]:
        pieces = self.sharding.pieces(self.name, self.mesh.tp.rank)
        if self.rows is None:
            return pieces
        return [part for piece in pieces if (part := piece.within(self.rows))]

    def fill(self, read: Callable[[Piece], Array]) -> None:
        """From a reader of blocks of logical tensors."""
        ops, rows = self.mesh.backend, self.tensor.shape[0]
        values = np.zeros(tuple(self.tensor.shape), ops.host_type(self.tensor))
        # For a 16-bit parameter, a file in a wider type is read and rounded a slab at a time.
        step = rows if values.itemsize > 2 else max(1, _SLAB * rows // values.size)
        for whole, start in itertools.product(self.pieces, range(0, rows, step)):
            if piece := whole.within(range(start, start + step)):
                _round_into(values[start:][piece.local], piece, read(piece))
        ops.assign(self.tensor, values)

    def blocks(self) -> list[tuple[Piece, Array]]:
        """The reverse of `fill`: a copy of each piece, on the host."""
        return self.begin_blocks()()

    def begin_blocks(self) -> Callable[[], list[tuple[Piece, Array]]]:
        """Take a snapshot. Any thread may call the result, which waits for it and cuts it up."""
        wait, pieces = self.mesh.backend.snapshot(self.tensor), self.pieces

        def cut() -> list[tuple[Piece, Array]]:
            values = wait()
            views = ((piece, values[piece.local]) for piece in pieces)
            return [(p, np.ascontiguousarray(x.T if p.transposed else x)) for p, x in views]

        return cut

    def initialise(self, seed: int) -> None:
        mean = self.sharding.mean

        def draw(piece: Piece) -> Array:
            if piece.std == 0:
                return np.array(mean)
            values = addressed.normal(addressed.key(seed, piece.name), piece.shape, piece.index)
            values[np.arange(piece.shape[0])[piece.index[0]] == self.sharding.zero_row] = 0
            return mean + piece.std * values

        self.fill(draw)


def _round_into(place: Array, piece: Piece, block: Array) -> None:
    with np.errstate(over="ignore"):
        place[...] = block.T if piece.transposed else block
    if place.dtype == np.float16 and np.isinf(place).sum() > np.isinf(block).sum():
        raise InputError(f"{piece.name} is too large for fp16; use bf16 or fp32")


def with_added(mesh: Mesh, module: Any, declared: Iterable[Parameter]) -> list[Parameter]:
    """Each tensor once, and then any that a user has added, taken to be whole on every rank."""
    found: dict[int, Parameter] = {}
    for parameter in declared:
        found.setdefault(id(parameter.tensor), parameter)
    for name, tensor in module.named_parameters():
        if id(tensor) not in found:
            shape = tuple(tensor.shape) or (1,)
            whole = Sharding(shape, 0, (Split.copies(shape[0], mesh.tp.size),))
            found[id(tensor)] = Parameter(mesh, name, tensor, whole)
    return list(found.values())


@functools.cache
def _native(neutral: type, base: type) -> type:
    namespace = {"_neutral": neutral, "__module__": neutral.__module__, "__doc__": neutral.__doc__}
    return type(neutral.__name__, (neutral, base), namespace)
