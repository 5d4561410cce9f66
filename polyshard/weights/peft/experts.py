"""Reading experts' factors, in any layout that PEFT has stored, as [experts, rows, columns]."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from packaging.version import Version

from polyshard.core.backend import Array, Shape
from polyshard.weights.peft.views import View
from polyshard.weights.sources.tensor_files import Header, Index

# Before this release, PEFT took a stack for [experts, inputs, outputs], and so factored the
# transpose of each matrix.
LAYOUT_VERSION = Version("0.19.1")


class Pair(NamedTuple):
    """The factors of one module."""

    a: View
    b: View

    def fits(self, rank: int, outputs: int, inputs: int) -> bool:
        return (self.a.header.shape, self.b.header.shape) == ((rank, inputs), (outputs, rank))


def is_transposed(version: Version | None, keys: Collection[str]) -> bool | None:
    """Return whether stacked experts' factors have the layout from before `LAYOUT_VERSION`.

    The config's version decides, or else its `keys`. None means that neither tells.
    """
    if version is not None:
        is_between = version.is_devrelease and version.release == LAYOUT_VERSION.release
        return None if is_between else version < LAYOUT_VERSION
    if "qalora_group_size" in keys and "ensure_weight_tying" not in keys:
        return True  # PEFT 0.17
    is_polyshards = "inference_mode" in keys and "bias" not in keys  # PEFT always writes both
    return False if is_polyshards or "velora_config" in keys else None  # a key since PEFT 0.20


def unflattened(pair: Pair, count: int, transposed: bool, whole: Callable[[View], Array]) -> Pair:
    """Return the stacks of PEFT's A, [experts x rank, inputs], and B, [outputs, rank x experts].

    One expert's B is spread over all of PEFT's, which `whole` therefore keeps between reads.
    """
    flat, inputs = pair.a.header.shape
    outputs, _ = pair.b.header.shape
    rank = flat // count

    def read_a(index: Index) -> Array:
        experts, ranks, columns = index
        stored = pair.a.read((slice(experts.start * rank, experts.stop * rank), columns))
        return stored.reshape(experts.stop - experts.start, rank, -1)[:, ranks]

    def read_b(index: Index) -> Array:
        return whole(pair.b).reshape(outputs, rank, count).transpose(2, 0, 1)[index].copy()

    a = View(Header((count, rank, inputs), pair.a.header.dtype), read_a)
    b = View(Header((count, outputs, rank), pair.b.header.dtype), read_b)
    return Pair(_transposed(b), _transposed(a)) if transposed else Pair(a, b)


def _transposed(stack: View) -> View:
    (count, rows, columns), dtype = stack.header
    return View(
        Header((count, columns, rows), dtype),
        lambda at: stack.read((at[0], at[2], at[1])).swapaxes(1, 2),
    )


def flattened(values: Array, is_a: bool) -> Array:
    """Return a stack of factors as the one matrix that PEFT stores."""
    if is_a:
        return values.reshape(-1, values.shape[2])
    return np.ascontiguousarray(values.transpose(1, 2, 0)).reshape(values.shape[1], -1)


def stacked(parts: Sequence[Mapping[int, tuple[Pair, float]]], shape: Shape) -> Pair:
    """Join the factors that single experts have, for the parts of a stack of that `shape`.

    Each pair comes with a multiplier for its B. The parts' ranks add up, and B is block-diagonal.
    An expert that has no factors gets zeros.
    """
    count, outputs, inputs = shape
    ranks = [max((x.a.header.shape[0] for x, _ in part.values()), default=0) for part in parts]
    starts = np.cumsum([0, *ranks])
    total = sum(ranks)
    height = outputs // len(parts)

    def a_of(expert: int) -> Array:
        matrix = np.zeros((total, inputs), np.float32)
        for start, part in zip(starts, parts, strict=False):
            if expert in part:
                a = part[expert][0].a.whole()
                matrix[start : start + len(a)] = a
        return matrix

    def b_of(expert: int) -> Array:
        matrix = np.zeros((len(parts), height, total), np.float32)
        for block, start, part in zip(matrix, starts, parts, strict=False):
            if expert in part:
                pair, multiplier = part[expert]
                b = pair.b.whole().astype(np.float32)
                block[:, start : start + b.shape[1]] = b * multiplier
        return matrix.reshape(outputs, total)

    return Pair(_stack((count, total, inputs), a_of), _stack((count, outputs, total), b_of))


def _stack(shape: Shape, matrix_of: Callable[[int], Array]) -> View:
    def read(index: Index) -> Array:
        return np.stack([matrix_of(expert)[index[1:]] for expert in range(shape[0])[index[0]]])

    return View(Header(shape, "F32"), read)
