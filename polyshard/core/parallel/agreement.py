"""Checks that ranks hold the same values, for the calls in which a user's code must see to that.

Every check makes the host wait, so neither the trainer nor a decoding step runs one.
"""

from __future__ import annotations

import functools
import logging
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polyshard.core.backend import Backend, Tensor
from polyshard.core.errors import InputError
from polyshard.core.group import Group

_SAMPLE = 64  # values of a floating tensor
_TOLERANCE = 0.02  # of the largest. A GPU's kernels may round differently from rank to rank.

SEED_ALIKE = "seed every rank alike before it makes its own layers, or use load_state_dict"
_WRAP_ALIKE = "wrap only ranks that hold the same shards together, never a model from load or build"


def check_same(groups: Sequence[Group], values: Mapping[str, Any], fix: str) -> None:
    """Raise on all ranks of the grid that `groups` span, unless they have the same `values`.

    Those are tensors, arrays or what JSON holds. Ids and masks must be equal, and other tensors
    close in a sample of their values.
    """
    groups = [group for group in groups if group.size > 1]
    if not groups:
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


def check_unwrapped(group: Group, shard: Tensor) -> None:
    """Raise if a data-parallel wrapper is running, and mixes the shards of `group`'s ranks."""
    mixed = [rank for rank in group.backend.data_parallel_ranks(shard) if rank in group.ranks]
    if len(mixed) > 1:
        raise InputError(
            f"DistributedDataParallel or DataParallel gives ranks {mixed} the same weights, and "
            f"they must hold different shards; {_WRAP_ALIKE}, and load the weights again"
        )


def check_divided(group: Group, shard: Tensor, earlier: list[float]) -> None:
    """Raise if a broadcast has given all ranks of `group` the first one's `shard` of a matrix.

    `earlier` is its `sample` when we last wrote or checked it. Unless the values descend from the
    first rank's, the user has drawn equal ones on every rank, which is legal and only warned of.
    """
    now, before = zip(*group.exchange([sample(group.backend, shard), earlier]), strict=True)
    is_regular = len(set(now[0])) <= 2  # such as zeros or an identity
    if group.size == 1 or now == before or is_regular or any(each != now[0] for each in now):
        return
    text = (
        f"ranks {list(group.ranks)} hold the same shard of a weight that they divide, as after "
        f"DistributedDataParallel or DataParallel over them; {_WRAP_ALIKE}, and set weights with "
        "polyshard.load_state_dict"
    )
    were_distinct = any(each != before[0] for each in before) and len(now[0]) == len(before[0])
    if were_distinct and math.dist(now[0], before[0]) < math.hypot(*before[0]) / 2:
        raise InputError(text)
    _warn_once(text)


@functools.cache
def _warn_once(text: str) -> None:
    logging.getLogger("polyshard").warning(text)


def _describe(ops: Backend, name: str, x: Any) -> tuple[str, Any]:
    """Return the text that a message shows for `x`, and a checksum or sample of its values."""
    if not getattr(x, "shape", None):
        return repr(x.item() if hasattr(x, "item") else x), None
    shown = f"of shape {tuple(x.shape)}"
    if "float" in str(x.dtype) and not name.endswith("mask"):
        return shown, sample(ops, x)
    return shown, zlib.crc32(np.ascontiguousarray(ops.host(x), np.float64).data)


def sample(ops: Backend, x: Tensor) -> list[float]:
    """Return a few values from all over `x`."""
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
