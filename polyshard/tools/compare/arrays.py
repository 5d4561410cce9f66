"""Finding which of two sides' tensors belong together, and measuring how far apart they are."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from polyshard.core.backend import Array
from polyshard.tools.relative_error import l2_norm, relative_error

_MOST_DIMS = 5  # with more dimensions than this, their permutations are not tried
_MASKED = -5000  # attention masks add from -1e4 to -inf


def as_array(value: object) -> Array | None:
    """Return numbers as an array of a type that every framework reads alike, or else None."""
    if not isinstance(value, int | float | np.generic | np.ndarray):
        return None
    dtype = np.asarray(value).dtype
    if dtype.kind == "u" and dtype.itemsize > 1:  # Paddle takes uint16 for bfloat16
        dtype = np.dtype(np.int64)
    return np.asarray(value, dtype.newbyteorder("=")) if dtype.kind in "biuf" else None


def norm(values: Array) -> float:
    """Return the L2 norm of the finite values."""
    return l2_norm(values[np.isfinite(values)])


def tensor_error(ours: Array, theirs: Array, floor: float = 0) -> float:
    """Return the relative error of `theirs`, allowing for masks, indices and shared NaNs.

    The divisor is the norm of `ours`, or `floor` if that is larger, or the norm of `theirs` if both
    are zero. A NaN or an infinity is no error where both sides have it, and otherwise infinite.
    """
    if ours.shape != theirs.shape:
        return math.inf
    is_same = ours == theirs
    if is_same.all():
        return 0
    if ours.dtype.kind == "f":
        is_masked = ours < _MASKED
        if is_masked.any() and not is_masked.all():
            # Measured together, a mask would dominate the norm and hide errors in the other scores.
            parts = (is_masked, ~is_masked)
            return max(tensor_error(ours[part], theirs[part], floor) for part in parts)
    is_finite = np.isfinite(ours) & np.isfinite(theirs)
    is_both_nan = np.isnan(ours) & np.isnan(theirs)
    if not (is_finite | is_same | is_both_nan).all():
        return math.inf
    divisor = max(norm(ours), floor) or norm(theirs) or 1
    error = relative_error(theirs[is_finite], reference=ours[is_finite], floor=divisor)
    return error if ours.dtype.kind in "fc" else max(error, 1)  # an index is never nearly right


@dataclass(frozen=True)
class Arrangement:
    """A transpose and reshape of a reference tensor to the candidate's layout, such as NHWC."""

    dims: tuple[int, ...]
    shape: tuple[int, ...]

    def __call__(self, values: Array) -> Array:
        return values.transpose(self.dims).reshape(self.shape)


def arrange(ours: Array, theirs: Array, tolerance: float) -> tuple[Arrangement | None, float]:
    """Return the arrangement that makes `ours` equal `theirs`, or the plainest, and its error."""
    if ours.size != theirs.size:
        return None, math.inf
    plainest, *others = _arrangements(ours.shape, theirs.shape)
    error = tensor_error(plainest(ours), theirs)
    if error > tolerance and math.isclose(norm(ours), norm(theirs), rel_tol=tolerance):
        for other in others:
            if (smaller := tensor_error(other(ours), theirs)) <= tolerance:
                return other, smaller
    return plainest, error


def _arrangements(ours: tuple[int, ...], theirs: tuple[int, ...]) -> Iterator[Arrangement]:
    dims = tuple(range(len(ours)))
    if len(dims) <= _MOST_DIMS:
        for order in permutations(dims):
            if tuple(ours[dim] for dim in order) == theirs:
                yield Arrangement(order, theirs)
    yield Arrangement(dims, theirs)


def pair_keys(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """Map each of their keys to one of ours: the same key, or else the next unpaired one."""
    ours, theirs = list(ours), list(theirs)
    pairs = {key: key for key in theirs if key in ours}
    left = ([key for key in keys if key not in pairs] for keys in (theirs, ours))
    return pairs | dict(zip(*left, strict=False))
