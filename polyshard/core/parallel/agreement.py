"""Finding out whether ranks hold the same values, where a user's code has to see to that.

Every check makes the host wait, so neither the trainer nor a decoding step runs one.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polyshard.core.backend import Backend, Tensor
from polyshard.core.errors import InputError
from polyshard.core.group import Group
from polyshard.core.parallel.parameter import Parameter

_SAMPLE = 64  # values of a floating tensor
_TOLERANCE = 0.02  # of the largest. A GPU's kernels may round differently from rank to rank.

SEED_ALIKE = "seed every rank alike before it makes its own layers, or use load_state_dict"


def check_same(groups: Sequence[Group], values: Mapping[str, Any], fix: str) -> None:
    """Raise on all ranks of the grid that `groups` span, unless they have the same `values`.

    Those are tensors, arrays or what JSON holds. Ids and masks must be equal, and other tensors
    close in a sample of their values.
    """
    if not (groups := [group for group in groups if group.size > 1]):
        return
    ops = groups[0].backend
    told: list[Any] = [(ops.job.rank, {k: _describe(ops, k, x) for k, x in values.items()})]
    for group in groups:
        told = [entry for entries in group.exchange(told) for entry in entries]
    (first, ours), *others = told
    for rank, theirs in others:
        for name in ours | theirs:
            (a, x), (b, y) = (each.get(name, ("None", None)) for each in (ours, theirs))
            if a != b:
                found = f"is {a} on rank {first} and {b} on rank {rank}"
            elif not _are_close(x, y):
                found = f"has other values on rank {rank} than on rank {first}"
            else:
                continue
            raise InputError(f"the ranks disagree: {name} {found}; {fix}")


def check_divided(parameters: Sequence[Parameter]) -> None:
    """Raise if all tensor-parallel ranks have one shard of each matrix, as after a broadcast."""
    matrices = [p for p in parameters if p.tensor.ndim == 2 and not p.sharding.is_copied]
    if not matrices or (tp := matrices[0].mesh.tp).size == 1:
        return
    samples = [sample(tp.backend, p.tensor) for p in matrices]
    told = tp.exchange(samples)
    is_regular = all(len(set(each)) <= 2 for each in samples)  # such as zeros or an identity
    if all(theirs == samples for theirs in told) and not is_regular:
        raise InputError(
            f"all {tp.size} tensor-parallel ranks hold the same shard of {matrices[0].name}, as "
            "after DistributedDataParallel or DataParallel over them, or after each was given the "
            "same values; wrap only ranks of one mesh.tp.rank together, and set weights with "
            "polyshard.load_state_dict"
        )


def _describe(ops: Backend, name: str, x: Any) -> tuple[str, Any]:
    """What a message shows of `x`, and a checksum or a sample of its values."""
    if not getattr(x, "shape", None):
        return repr(x.item() if hasattr(x, "item") else x), None
    shown = f"of shape {tuple(x.shape)}"
    if "float" in str(x.dtype) and not name.endswith("mask"):
        return shown, sample(ops, x)
    return shown, zlib.crc32(np.ascontiguousarray(ops.host(x), np.float64).data)


def sample(ops: Backend, x: Tensor) -> list[float]:
    """A few values from all over `x`."""
    size = math.prod(x.shape)
    step = max(1, size // _SAMPLE)
    while math.gcd(step, size) > 1:  # or it would keep to a few columns
        step += 1
    flat = (x if isinstance(x, np.ndarray) else ops.detach(x)).reshape([-1])[::step]
    return list((flat if isinstance(flat, np.ndarray) else ops.numpy(flat)).astype(float).tolist())


def _are_close(x: Any, y: Any) -> bool:
    if not (isinstance(x, list) and isinstance(y, list)):
        return bool(x == y)
    largest = max((abs(value) for value in x if math.isfinite(value)), default=0)
    return np.allclose(x, y, 0, _TOLERANCE * largest, equal_nan=True)
