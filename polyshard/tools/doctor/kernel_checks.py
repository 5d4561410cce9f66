"""Runs a backend's fast kernels against their plain forms, on the device at hand."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from polyshard.core.attention.blockwise import Blockwise
from polyshard.core.attention.call import Call, Sequences
from polyshard.core.attention.kernel import TILE, Kernel, Needs
from polyshard.core.backend import Backend, Tensor
from polyshard.core.joining import padded
from polyshard.core.kernels.plain import AdamStep, Softmax
from polyshard.core.kernels.segments import Segments
from polyshard.core.random import addressed
from polyshard.core.random.dropout_masks import AttentionDropout, send_keys

# Of the norm of the difference over that of the plain form's result, which is computed in fp32.
TOLERANCES = {"fp32": 2e-5, "fp16": 4e-3, "bf16": 3e-2}
ROWS, WIDTH = 200, 96


class Inputs:
    """The same random tensors each time one is made, in values that every precision holds."""

    def __init__(self, ops: Backend, precision: str) -> None:
        self.ops, self.like = ops, ops.parameter((1,), precision)
        self.rng, self.leaves = np.random.default_rng(0), list[Tensor]()

    def __call__(self, *shape: int, is_wide: bool = False) -> Tensor:
        values = (np.round(self.rng.normal(size=shape) * 32) / 64).astype(np.float32)
        return self.ops.tensor(values, None if is_wide else self.like)

    def leaf(self, *shape: int) -> Tensor:
        self.leaves.append(self.ops.detach(self(*shape), requires_grad=self.ops.trains))
        return self.leaves[-1]

    def with_gradients(self, output: Tensor) -> list[Tensor]:
        if not (self.ops.trains and self.leaves):
            return [output]
        self.ops.backward([output], [self(*output.shape)])
        return [output, *map(self.ops.grad, self.leaves)]


Case: TypeAlias = Callable[[Backend, Inputs], Sequence[Tensor]]


def _dropout(ops: Backend, new: Inputs) -> Sequence[Tensor]:
    x, hashes = new.leaf(ROWS, WIDTH), addressed.mix(0, np.arange(ROWS + WIDTH))
    keys = send_keys(ops, hashes[:ROWS, None], hashes[None, ROWS:], 0.25, x)
    return new.with_gradients(ops.dropout_mask(keys, 0.25, x)(x))


def _cross_entropy(ops: Backend, new: Inputs) -> Sequence[Tensor]:
    """Plain, and then with a cap on logits that are the first columns of a padded matrix."""
    results, targets = [], ops.tensor(new.rng.integers(0, 5003, ROWS))
    for cap, padding in ((None, 0), (5.0, 53)):
        logits = (new(ROWS, 5003 + padding) * 4)[:, :5003]
        softmax = Softmax(range(5003), 5003, 0.1, cap=cap, padding=padding)
        losses, grad = ops.cross_entropy(logits, targets, softmax, True)
        results += [losses, padded(ops, grad, 1, 5003 + padding)]
    return results


def _adamw(ops: Backend, new: Inputs) -> Sequence[Tensor]:
    param, grad, mean, root = (new(ROWS, WIDTH, is_wide=True) for _ in range(4))
    square, step = root * root, AdamStep(3, 0.1, (0.9, 0.95), 1e-3, 0.1, 0.5)
    with ops.no_grad():
        ops.adamw([param], [grad], [mean], [square], step)
    return param, mean, square


def _overwrite_all(ops: Backend, new: Inputs) -> Sequence[Tensor]:
    """The types are mixed, as in a 16-bit model whose routers are in fp32."""
    xs = [new(ROWS, WIDTH), new(ROWS, WIDTH, is_wide=True), new(WIDTH)]
    ops.overwrite_all(xs, [new(*x.shape, is_wide=True) for x in xs])
    return xs


def _uniform(ops: Backend, new: Inputs) -> Sequence[Tensor]:
    return [ops.uniform(addressed.mix(0, np.arange(3)), 5003, ops.tensor(np.zeros(1)))]


def _segments(ops: Backend) -> Segments:
    return Segments(ops, ops.tensor(np.array([0, 131, 1, 0, ROWS - 132, 0])))


def _grouped_matmul(ops: Backend, new: Inputs) -> Sequence[Tensor]:
    cases = itertools.product([(40, WIDTH), (27, 13)], [True, False])
    return [
        ops.grouped_matmul(new(ROWS, shape[tb]), new(6 * shape[0], shape[1]), _segments(ops), tb)
        for shape, tb in cases
    ]


def _grouped_outer(ops: Backend, new: Inputs) -> Sequence[Tensor]:
    """A group without rows must get zeros, even in memory that has just held other products."""
    results, all_used = [], Segments(ops, ops.tensor(np.array([30] * 5 + [ROWS - 150])))
    for width in (40, 13):
        a, b, segments = new(ROWS, width), new(ROWS, width + 8), _segments(ops)
        ops.grouped_outer(a, b, all_used)
        results.append(ops.grouped_outer(a, b, segments))
    return results


CASES: dict[str, Case] = {
    "linear": lambda ops, new: new.with_gradients(
        ops.linear(new.leaf(ROWS, WIDTH), new.leaf(4 * WIDTH, WIDTH), new.leaf(4 * WIDTH))
    ),
    "add_outer": lambda ops, new: [ops.add_outer(new(24, WIDTH), new(ROWS, 24), new(ROWS, WIDTH))],
    "add_linear": lambda ops, new: new.with_gradients(
        ops.add_linear(new.leaf(ROWS, WIDTH) * 2, new.leaf(ROWS, 8), new.leaf(WIDTH, 8))
    ),
    "sum_outer": lambda ops, new: [
        ops.sum_outer(ops.sum_outer(None, new(8, 24), new(8, WIDTH)), new(8, 24), new(8, WIDTH))
    ],
    "grouped_matmul": _grouped_matmul,
    "grouped_outer": _grouped_outer,
    "rms_norm": lambda ops, new: new.with_gradients(
        ops.rms_norm(new.leaf(ROWS, WIDTH), new.leaf(WIDTH), 1e-5)
    ),
    "rope": lambda ops, new: new.with_gradients(
        ops.rope(new.leaf(ROWS, 3, 32), new(ROWS, 1, 32), new(ROWS, 1, 32))
    ),
    "swiglu": lambda ops, new: new.with_gradients(ops.swiglu(new.leaf(ROWS, 2 * WIDTH))),
    "dropout_mask": _dropout,
    "cross_entropy": _cross_entropy,
    "scale": lambda ops, new: [
        ops.scale(new(ROWS, WIDTH, is_wide=True), ops.tensor(np.array(0.3, np.float32)), new.like)
    ],
    "accumulate": lambda ops, new: [ops.accumulate(new(ROWS, is_wide=True), new(ROWS))],
    "sum_squares": lambda ops, new: [ops.sum_squares(new(ROWS, WIDTH, is_wide=True))],
    "squared_norms": lambda ops, new: [ops.squared_norms([new(ROWS, WIDTH), new(WIDTH)])],
    "adamw": _adamw,
    "overwrite_all": _overwrite_all,
    "uniform": _uniform,
}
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
    """Nothing, if the kernel does not take such a call."""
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
    """Each one that `ops` has a form of its own for, in each precision that it computes in."""
    for precision in ops.precisions():
        compare = partial(_compare, ops, plain, precision)
        for name, case in CASES.items():
            is_own = getattr(type(ops), name) is not getattr(Backend, name)
            if is_own and (ops.trains or name != "adamw"):
                yield from compare(name, False, partial(case, ops), partial(case, plain))
        for kernel in ops.attention_kernels():
            for call in itertools.product(ATTENTION, OPTIONS):
                forms = (partial(_attention, k, *call) for k in (kernel, Blockwise(plain)))
                yield from compare(kernel.name, True, *forms)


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
