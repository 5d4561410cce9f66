"""Arrays that the host works out and the device needs, sent together ahead of their use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polyshard.core.tensors import Array, Tensor, TensorOps


class Staged(np.ndarray[Any, Any]):
    """A NumPy array that also has a copy on the device. What is computed from it has none."""

    tensor: Tensor = None
    # The positions of a decoding step have this. It takes a function of positions, and returns that
    # function's arrays as tensors. The host computes them before the step, which may be a replay.
    derive: Callable[[Callable[[Array], Sequence[Array]]], Sequence[Tensor]] | None = None

    def __array_wrap__(self, array: Any, *context: Any) -> Any:
        return np.asarray(array)[()]


def stage(ops: TensorOps, arrays: Sequence[Array], like: Tensor) -> list[Staged]:
    """Send `arrays` to the device of `like`. Those of int32 and int64 all go in one copy."""
    staged = [array.view(Staged) for array in arrays]
    integers = [array for array in staged if array.dtype.kind != "f"]
    tensors = iter(ops.tensors([np.asarray(array) for array in integers], like))
    for array in staged:
        array.tensor = ops.tensor(np.asarray(array)) if array.dtype.kind == "f" else next(tensors)
    return staged


def on_device(ops: TensorOps, values: Array, like: Tensor) -> Tensor:
    """Return `values` as a tensor that must not be changed. Staged ones are not copied again."""
    tensor = values.tensor if isinstance(values, Staged) else None
    return ops.tensor(np.asarray(values), like) if tensor is None else tensor


def within(ops: TensorOps, ids: Tensor, held: range) -> tuple[Tensor, Tensor]:
    """Return each id's place in `held`, or else 0, and 1 or 0 for whether it has a place."""
    is_held = ops.cast(ids >= held.start, ids) * ops.cast(ids < held.stop, ids)
    return (ids - held.start) * is_held, is_held
