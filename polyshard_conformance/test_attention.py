"""Every kernel that can run here against fp64, and the choice among them."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import strategies as st

from polyshard.core.attention import blockwise
from polyshard.core.attention.call import Call, Sequences
from polyshard_conformance.attention_cases import Case
from polyshard_conformance.checks import assert_close
from polyshard_conformance.seeded import given


@given(st.integers(0, 2**32).map(Case.draw), examples=120)
def test_every_kernel_equals_fp64_wherever_it_serves(mesh, case):
    served = {name: case.check(kernel) for name, kernel in mesh.attend.kernels.items()}
    assert served["blockwise"]


@given(st.integers(0, 2**32).map(Case.draw), examples=30)
def test_sinks_and_their_gradient_equal_fp64(mesh, case):
    case = replace(case, has_sinks=True)
    served = {name: case.check(kernel) for name, kernel in mesh.attend.kernels.items()}
    assert served["blockwise"]


@pytest.mark.parametrize(("length", "has_sinks"), [(384, False), (513, False), (400, True)])
def test_lengths_at_which_a_kernel_may_take_another_route(mesh, length, has_sinks):
    case = Case((length,) * 2, (length,) * 2, has_sinks=has_sinks)
    assert sum(case.check(kernel) for kernel in mesh.attend.kernels.values())


@pytest.mark.parametrize("queries", [200, 400])
def test_many_queries_that_follow_earlier_keys(mesh, queries):
    case = Case((queries,), (700,))
    assert sum(case.check(kernel) for kernel in mesh.attend.kernels.values())


def test_heads_of_width_512(mesh):
    case = Case((40, 9), (70, 9), kv_heads=1, dim=512)
    assert sum(case.check(kernel) for kernel in mesh.attend.kernels.values())


def test_causality_aligns_to_the_last_key(mesh, ops):
    q, k = (ops.tensor(np.zeros((n, 1, 8), np.float32)) for n in (2, 5))
    v = ops.tensor(np.arange(5, dtype=np.float32)[:, None, None].repeat(8, 2))
    assert_close(
        ops.numpy(mesh.attend(Call(q, k, v, Sequences((2,), (5,)), 1.0)))[:, 0, 0], [1.5, 2]
    )


def test_blockwise_computes_in_fp32_for_fp16(mesh, ops, monkeypatch):
    half, types, softmax = ops.tensor(np.zeros(1, np.float16)), set(), ops.softmax
    monkeypatch.setattr(ops, "softmax", lambda x: types.add(x.dtype) or softmax(x))
    assert Case((9,), (9,)).check(
        mesh.attend.kernels["blockwise"], lambda x: ops.cast(x, half), 2e-3
    )
    assert types == {ops.widen(half).dtype} != {half.dtype}


@pytest.mark.trains
def test_blockwise_skips_masked_blocks_and_never_holds_all_scores(mesh, ops, monkeypatch):
    shapes, softmax, size = [], ops.softmax, blockwise.BLOCK
    monkeypatch.setattr(ops, "softmax", lambda x: shapes.append(tuple(x.shape)) or softmax(x))
    Case((3 * size,), (3 * size,), kv_heads=1, group=1).check(mesh.attend.kernels["blockwise"])
    assert shapes == [(1, size, 3 * size), (1, size, 2 * size), (1, size, size)] * 2


@pytest.mark.parametrize("window", [1, 128, 150])
def test_a_window_over_several_blocks_of_queries(mesh, window):
    for case in Case((400,), (400,), window=window), Case((270,), (530,), window=window):
        assert sum(case.check(kernel) for kernel in mesh.attend.kernels.values())


def test_blockwise_skips_the_blocks_outside_a_window(mesh, ops, monkeypatch):
    widths, softmax, size = [], ops.softmax, blockwise.BLOCK
    monkeypatch.setattr(ops, "softmax", lambda x: widths.append(x.shape[2]) or softmax(x))
    case = Case((3 * size,), (3 * size,), window=9, backward=False)
    case.check(mesh.attend.kernels["blockwise"])
    assert widths == [size + 9, size + 9, size]
