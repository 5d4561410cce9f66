"""Comparing a backend's fast kernels with their plain forms, on the device at hand."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polyshard.core.attention.blockwise import Blockwise
from polyshard.core.attention.call import Call, Sequences
from polyshard.core.attention.kernel import TILE, Kernel, Needs
from polyshard.core.backend import KERNELS, Array, Backend, Tensor
from polyshard.core.errors import Uncapturable
from polyshard.core.kernels.declaration import Inputs
from polyshard.core.kernels.paged import PAGE, Pages
from polyshard.core.random import addressed
from polyshard.core.random.dropout_masks import AttentionDropout
from polyshard.tools.relative_error import relative_error

# The largest relative error against the plain form's result, which is computed in fp32.
TOLERANCES = {"fp32": 2e-5, "fp16": 4e-3, "bf16": 3e-2}

# Each attention kernel is checked with each of these options, on each of these sequences.
OPTIONS: list[dict[str, Any]] = [
    {},
    {"window": 100},
    {"softcap": 2.0},
    {"dropout": 0.25},
    {"sinks": 4},
]
ATTENTION = [
    Sequences((TILE, TILE), (TILE, TILE)),
    Sequences((150, 33, 7), (150, 33, 7)),
    Sequences((65, 9), (140, 9)),  # a later chunk of a prompt
    Sequences((65,), (577,)),
]


def _attention(
    kernel: Kernel, sequences: Sequences, options: dict[str, Any], new: Inputs
) -> Sequence[Tensor]:
    """Return one call's output and gradients, or nothing if the kernel refuses the call."""
    # As in prefill, a call with fewer queries than keys has no gradients.
    make = new.leaf if sequences.queries == sequences.keys else new
    q = make(sum(sequences.queries), 4, 64)  # [tokens, heads, head size]
    k = make(sum(sequences.keys), 2, 64)
    v = make(sum(sequences.keys), 2, 64)
    if "dropout" in options:  # portable, so that both kernels have the same mask
        rows = addressed.splitmix64(0, np.arange(4 * q.shape[0])).reshape(-1, 4)
        columns = addressed.splitmix64(1, np.arange(sum(sequences.keys)))
        options = options | {"dropout": AttentionDropout(options["dropout"], rows, columns, None)}
    if "sinks" in options:  # their number
        options = options | {"sinks": make(options["sinks"])}
    call = Call(q, k, v, sequences, 0.3, **options)
    if kernel.refusal(Needs.of(kernel.ops, call)):
        return []
    return new.with_gradients(kernel(call))


def _decoding_step(ops: Backend, new: Inputs, *, is_captured: bool) -> Sequence[Tensor]:
    """Return the results of the second of two decoding steps, or nothing if capture is refused."""
    weight, pool = new(3 * 64, 64), new(6 * PAGE, 1, 64)
    table = np.array([[4, 1, 0], [2, 5, 3]], np.int32)

    def step(x: Tensor, rows: Tensor, table: Tensor, counts: Tensor) -> Sequence[Tensor]:
        q, k = ops.split(ops.linear(x, weight).reshape([2, 3, 64]) * 0.25, [2, 1], 1)
        keys = ops.put_rows(pool, rows, k)
        return [ops.paged_attention(q, keys, keys, Pages(ops, table, counts), 0.3), k]

    def inputs(counts: Array) -> list[Any]:
        last = counts.astype(np.int64) - 1
        return [new(2, 64), table[[0, 1], last // PAGE] * PAGE + last % PAGE, table, counts]

    def plainly(x: Tensor, *arrays: Array) -> Sequence[Tensor]:
        return step(x, *map(ops.tensor, arrays))

    first, second = (inputs(np.array([PAGE, 40], np.int32) + more) for more in (0, 1))
    with ops.no_grad():
        try:
            run = ops.capture(step, first, [weight, pool]) if is_captured else plainly
        except Uncapturable:
            return []
        run(*first)
        return run(*second)


@dataclass(frozen=True)
class Outcome:
    """The result of one check of one kernel, in one precision."""

    kernel: str
    is_attention: bool
    fault: str | None  # how it differs or fails, or None if it passes


class _Check(NamedTuple):
    """A kernel's two forms, each as a function that makes its inputs and returns its results."""

    kernel: str
    fast: Callable[[Inputs], Sequence[Tensor]]
    plain: Callable[[Inputs], Sequence[Tensor]]
    is_attention: bool = False


def check_kernels(ops: Backend, plain: Backend) -> Iterator[Outcome]:
    """Check each kernel that `ops` overrides, in each precision that it computes in."""
    for precision in ops.precisions():
        for check in _checks(ops, plain):
            outcome = _run(check, ops, plain, precision)
            if outcome:
                yield outcome


def _checks(ops: Backend, plain: Backend) -> Iterator[_Check]:
    """Yield a check of each overridden kernel, of capture, and of each attention kernel's calls."""
    for name, declared in KERNELS.items():
        is_overridden = getattr(type(ops), name) is not declared.plain
        if is_overridden and (ops.trains or not declared.needs_training):
            yield _Check(
                name, fast=partial(declared.check, ops), plain=partial(declared.check, plain)
            )
    yield _Check(
        "capture",
        fast=partial(_decoding_step, ops, is_captured=True),
        plain=partial(_decoding_step, plain, is_captured=False),
    )
    for kernel in ops.attention_kernels():
        for sequences, options in itertools.product(ATTENTION, OPTIONS):
            yield _Check(
                kernel.name,
                fast=partial(_attention, kernel, sequences, options),
                plain=partial(_attention, Blockwise(plain), sequences, options),
                is_attention=True,
            )


def _run(check: _Check, ops: Backend, plain: Backend, precision: str) -> Outcome | None:
    """Run both forms and compare their results. Return None if the kernel refuses the call."""
    try:
        results = [ops.numpy(x) for x in check.fast(Inputs(ops, precision))]
        if not results:
            return None
        expected = [plain.numpy(x) for x in check.plain(Inputs(plain, "fp32"))]
        pairs = zip(results, expected, strict=True)
        # Unlike Python's `max`, NumPy's keeps a NaN.
        gap = np.max([relative_error(result, reference=exact) for result, exact in pairs])
        fault = None if gap <= TOLERANCES[precision] else f"differs by {gap:.1e} in {precision}"
    except Exception as error:  # of any kind that a framework or its compiler has
        one_line = " ".join(repr(error).split())
        fault = f"fails in {precision} ({one_line[:200]})"
    return Outcome(check.kernel, check.is_attention, fault)
