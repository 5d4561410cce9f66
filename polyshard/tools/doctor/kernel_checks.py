"""Comparing a backend's fast kernels with their plain forms, on the device at hand."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from polyshard.core.attention.blockwise import Blockwise
from polyshard.core.attention.call import Call, Sequences
from polyshard.core.attention.kernel import TILE, Kernel, Needs
from polyshard.core.backend import KERNELS, Backend, Tensor
from polyshard.core.kernels.declaration import Inputs
from polyshard.core.random import addressed
from polyshard.core.random.dropout_masks import AttentionDropout

# The largest relative error against the plain form's result, which is computed in fp32.
TOLERANCES = {"fp32": 2e-5, "fp16": 4e-3, "bf16": 3e-2}

OPTIONS: list[dict[str, Any]] = [{}, {"window": 100}, {"softcap": 2.0}, {"dropout": 0.25}]
ATTENTION = [
    Sequences((TILE, TILE), (TILE, TILE)),
    Sequences((150, 33, 7), (150, 33, 7)),
    Sequences((1, 1, 1), (150, 33, 7), slots=(2, 0, 1), capacity=160),  # decoding
    Sequences((65, 9), (140, 9), slots=(0, 1), capacity=160),  # a later chunk of a prompt
    Sequences((65,), (577,), slots=(0,), capacity=600),
]


def _attention(
    kernel: Kernel, sequences: Sequences, options: dict[str, Any], new: Inputs
) -> Sequence[Tensor]:
    """Return one call's output and gradients, or nothing if the kernel refuses the call."""
    make, keys = new.leaf, sum(sequences.keys)
    if sequences.slots:
        make, keys = new, len(sequences.slots) * sequences.capacity
    q, k, v = make(sum(sequences.queries), 4, 64), make(keys, 2, 64), make(keys, 2, 64)
    if p := options.get("dropout"):  # portable, so that both kernels have the same mask
        rows = addressed.mix(0, np.arange(4 * q.shape[0])).reshape(-1, 4)
        columns = addressed.mix(1, np.arange(sum(sequences.keys)))
        options = options | {"dropout": AttentionDropout(p, rows, columns, None)}
    call = Call(q, k, v, sequences, 0.3, **options)
    if kernel.refusal(Needs.of(kernel.ops, call)):
        return []
    return new.with_gradients(kernel(call))


@dataclass(frozen=True)
class Outcome:
    kernel: str
    is_attention: bool
    fault: str | None


def check_kernels(ops: Backend, plain: Backend) -> Iterator[Outcome]:
    """Check each kernel that `ops` overrides, in each precision that it computes in."""
    for precision in ops.precisions():
        compare = partial(_compare, ops, plain, precision)
        for name, declared in KERNELS.items():
            is_overridden = getattr(type(ops), name) is not declared.plain
            if is_overridden and (ops.trains or not declared.needs_training):
                forms = partial(declared.check, ops), partial(declared.check, plain)
                yield from compare(name, False, *forms)
        for kernel in ops.attention_kernels():
            for call in itertools.product(ATTENTION, OPTIONS):
                fast, exact = (partial(_attention, k, *call) for k in (kernel, Blockwise(plain)))
                yield from compare(kernel.name, True, fast, exact)


def _compare(
    ops: Backend,
    plain: Backend,
    precision: str,
    name: str,
    is_attention: bool,
    fast: Callable[[Inputs], Sequence[Tensor]],
    exact: Callable[[Inputs], Sequence[Tensor]],
) -> Iterator[Outcome]:
    try:
        results = [ops.numpy(x) for x in fast(Inputs(ops, precision))]
        if not results:
            return
        pairs = zip(results, map(plain.numpy, exact(Inputs(plain, "fp32"))), strict=True)
        gap = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])
        fault = None if gap <= TOLERANCES[precision] else f"differs by {gap:.1e} in {precision}"
    except Exception as error:  # of any kind that a framework or its compiler has
        fault = f"fails in {precision} ({' '.join(repr(error).split())[:200]})"
    yield Outcome(name, is_attention, fault)
