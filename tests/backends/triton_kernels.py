"""Our Triton kernels without a GPU: `values` interprets them, and `builds` compiles them.

This is a program of its own, since Triton decides whether to interpret when it is imported.
"""

import os
import sys
from contextlib import contextmanager
from functools import partial
from itertools import product
from unittest import mock

os.environ["TRITON_INTERPRET"] = str(int(sys.argv[1] == "values"))

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

import polyshard
from polyshard.backends.torch import gumbel, paged
from polyshard.backends.torch import nf4 as fused_nf4
from polyshard.core import nf4
from polyshard_conformance.checks import assert_close
from polyshard_conformance.paged_cases import CASES, PagedCase

SHARED_MEMORY = 99 << 10  # for a program, on the least of the GPUs from compute capability 8.0 on


def attend(case, dtype, rows=slice(None)):
    q, keys, values, table, counts, bias, sinks = (
        x if x is None else torch.tensor(x, dtype=dtype if x.dtype.kind == "f" else None)
        for x in case.arrays()
    )
    options = case.SCALE, case.window, case.softcap, bias if bias is None else bias[rows], sinks
    table = table[rows, : -(-counts[rows].max() // 16)]
    return paged.attention(q[rows], keys, values, table, counts[rows], *options)


def check_attention(every_case):
    """In bf16 the interpreter's products are wrong, so fp16 stands for both 16-bit types."""
    for number, case in enumerate(CASES):
        for dtype, tolerance in (torch.float32, 1e-5), (torch.float16, 2e-3):
            if every_case or (dtype == torch.float16) == (number % 3 == 2):
                assert_close({case: attend(case, dtype)}, {case: case.reference()}, tolerance)

    case = PagedCase((300, 700), kv_heads=1)
    assert attend(case, torch.float32)[:1].equal(attend(case, torch.float32, slice(1)))

    # With only two spans, the longer sequence has spans that are longer than the shortest.
    with mock.patch.object(paged, "_PROGRAMS", 2):
        assert_close(attend(case, torch.float32), case.reference())

    # The last page of a pool that int32 cannot address. Only that page's memory is touched.
    pool = torch.empty((1 << 31) // 16 + 16, 1, 16, dtype=torch.float16)
    pool[-16:] = 3
    table, counts = (torch.tensor(x, dtype=torch.int32) for x in ([[len(pool) // 16 - 1]], [5]))
    arguments = pool, None, table, counts, 1.0, None, None, None, None
    assert paged.attention(pool[-1:], *arguments).eq(3).all()
    assert paged.attention(pool[-1:] * np.nan, *arguments).isnan().all()


def check_draws():
    """Compare with the plain form, which on a CPU is NumPy's in fp64."""
    plain = polyshard.init("torch", device="cpu", kernels="plain").backend
    torch.manual_seed(0)
    streams = torch.randint(-(2**63), 2**63 - 1, [6, 1])
    scores = (torch.randn(6, 2600) * 2).round()  # with many ties
    scores[:, ::7] = -np.inf
    cutoff = torch.tensor([[0, 300.5], [2, 0.5], [-np.inf, np.inf]] * 2, dtype=torch.float64)
    for dtype, temperature in (torch.float32, 0.7), (torch.bfloat16, 50), (torch.float16, 1e-300):
        for limits in None, cutoff:
            arguments = scores.to(dtype)[:, :2503], streams, cutoff.new([temperature]), limits
            assert gumbel.draw(*arguments).equal(plain.gumbel_max(*arguments))

    # Where all scores tie, a quota admits exactly the columns below it.
    flat, one = torch.zeros(6, 2503), cutoff.new([1])
    winners = plain.gumbel_max(flat, streams, one)
    for more, is_admitted in (0, False), (0.5, True):
        limits = torch.cat([winners * 0, winners + more], 1).double()
        assert (gumbel.draw(flat, streams, one, limits) == winners).tolist() == [[is_admitted]] * 6

    flat[0], flat[1], flat[2, 2500] = np.nan, -np.inf, np.inf
    assert 0 <= (drawn := gumbel.draw(flat, streams, one, None)).min() <= drawn.max() < 2503


def packed_rows(rows, columns, is_shifted):
    """Return rows with every index, scales of either sign and any size, and any shifts."""
    rng = np.random.default_rng(columns)
    scales = rng.normal(size=rows * columns + 64) * 10.0 ** rng.integers(-3, 2, rows * columns + 64)
    starts = np.arange(rows) * (columns + 63 if is_shifted else 64 * columns)
    indices = rng.integers(0, 16, (rows, columns), np.uint8)
    return torch.tensor(nf4.pack(indices, scales.astype(np.float32), starts, is_shifted=is_shifted))


def check_dequantising():
    """The interpreter rounds to bf16 wrongly, so fp16 stands for both 16-bit types."""
    plain = polyshard.init("torch", device="cpu", kernels="plain").backend
    sizes = [(9, 320, False), (1, 40, False), (5, 1, True), (66, 64, True), (7, 259, True)]
    for (rows, columns, is_shifted), dtype in product(sizes, [torch.float32, torch.float16]):
        packed = packed_rows(rows + 1, columns, is_shifted)[1:]
        expected = plain.dequantise(packed, columns, torch.ones(1, dtype=dtype))
        ours = fused_nf4.dequantise(packed, columns, dtype)
        assert ours.numpy().tobytes() == expected.numpy().tobytes(), (rows, columns, dtype)

    # The last tile of a matrix whose values int32 cannot address. Only its memory is touched.
    packed = torch.empty((1 << 25) + 4, 36, dtype=torch.uint8)
    packed[-4:] = packed_rows(4, 64, False)
    with only_program(len(packed) // 4 - 1):
        ours = fused_nf4.dequantise(packed, 64, torch.float16)
    assert ours[-4:].equal(plain.dequantise(packed[-4:], 64, ours))


def check_nf4_products():
    """Compare with fp64's product of the rounded values. Some groups are empty, and one is long."""
    cases = [(320, False, None), (259, True, [0, 1, 35, 0, 2]), (3, True, [2, 0]), (64, False, [4])]
    types = (torch.float32, 1e-6), (torch.float16, 1e-3)
    torch.manual_seed(0)
    for (columns, is_shifted, counts), (dtype, tolerance) in product(cases, types):
        sizes = counts or [3]
        packed = packed_rows(19 * len(sizes), columns, is_shifted)
        x = torch.randn(columns, sum(sizes), dtype=dtype).T
        stack = torch.tensor(nf4.unpack(packed.numpy(), columns)).to(dtype).double()
        pairs = zip(x.double().split(sizes), stack.split(19), strict=True)
        expected = torch.cat([rows @ matrix.T for rows, matrix in pairs])
        ours = fused_nf4.multiply(x, packed, counts and torch.tensor(counts))
        assert (ours.shape, ours.dtype) == (expected.shape, dtype)
        assert (ours - expected).norm() < tolerance * expected.norm(), (columns, dtype)


@contextmanager
def only_program(number):
    """Have the interpreter run one program of a grid of one dimension."""
    builder = interpreter.interpreter_builder
    launch = interpreter.InterpretedFunction.run

    def run(kernel, *arguments, grid, **named):
        return launch(kernel, *arguments, grid=(1,), **named)

    with (
        mock.patch.object(interpreter.InterpretedFunction, "run", run),
        mock.patch.object(builder, "set_grid_idx"),
        mock.patch.object(builder, "grid_idx", (number, 0, 0)),
    ):
        yield


def built(capability, launch):
    """Return the kernels that `launch` would run, built for a GPU of that compute capability."""
    kernels, run = [], triton.JITFunction.run
    driver = mock.Mock(get_current_device=lambda: capability)
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)

    def build(kernel, *arguments, warmup, **named):
        kernels.append(run(kernel, *arguments, warmup=True, **named))

    with mock.patch.object(triton.JITFunction, "run", build):
        launch()
    return kernels


def check_builds(every_case):
    every_option = {"window": 20, "softcap": 2.0, "has_bias": True, "has_sinks": True}
    latent = PagedCase((40,), kv_heads=1, group=16, dim=576, is_latent=True)
    cases = [
        (latent, torch.bfloat16, 90),
        (PagedCase((40,), dim=24, **every_option), torch.float32, 80),
    ]
    if every_case:
        wide = [PagedCase((40,), dim=dim) for dim in (8, 64, 80, 128, 192, 256, 288)]
        cases = [
            (case, dtype, capability)
            for case in [latent, PagedCase((40,), dim=64, **every_option), *wide]
            for dtype in (torch.bfloat16, torch.float32)
            for capability in (80, 90)
        ]
        cases += [(PagedCase((40,), dim=512), torch.bfloat16, each) for each in (80, 90)]
    for case, dtype, capability in cases:
        within, joining = built(capability, partial(attend, case, dtype))
        assert max(within.metadata.shared, joining.metadata.shared) <= SHARED_MEMORY, case
        assert ("mma" in within.asm["ptx"]) == (dtype != torch.float32)  # which would be TF32

    wide = torch.ones(1, 2, dtype=torch.float64)
    for capability, cutoff in [(90, wide), (80, None), (70, wide)][: 3 if every_case else 1]:
        arguments = torch.ones(1, 5003).half(), torch.tensor([[1]]), wide[0, :1], cutoff
        *_, drawing = built(capability, partial(gumbel.draw, *arguments))
        assert "lg2.approx" not in drawing.asm["ptx"]  # which would be a logarithm in fp32


def check_nf4_builds(every_case):
    cases = [(90, torch.bfloat16, False), (70, torch.float16, True), (80, torch.float32, True)]
    for capability, dtype, is_shifted in cases[: 3 if every_case else 1]:
        launches = [
            partial(fused_nf4.dequantise, packed_rows(rows, columns, is_shifted), columns, dtype)
            for rows, columns in [(32, 128), (48, 4096)]
        ]
        (kernel,), (again,) = (built(capability, launch) for launch in launches)
        assert kernel is again
        assert kernel.metadata.shared == 0 or dtype == torch.float32  # values stay in registers
        assert "st.global.v4" in kernel.asm["ptx"]  # 16 bytes at a time
        assert ".ftz" not in kernel.asm["ptx"]  # which would lose subnormal scales

    cases = [(90, torch.bfloat16, torch.tensor([1, 2])), (80, torch.float32, None)]
    cases += [(90, torch.bfloat16, None), (80, torch.float16, torch.tensor([1, 2]))]
    for capability, dtype, counts in cases[: 4 if every_case else 1]:
        packed = packed_rows(32, 128, capability == 80)
        (kernel,), (again,) = (
            built(capability, partial(fused_nf4.multiply, x.to(dtype), packed, counts))
            for x in (torch.ones(1, 128), torch.ones(16, 128))
        )
        assert kernel is again
        assert kernel.metadata.shared <= SHARED_MEMORY
        assert ("mma" in kernel.asm["ptx"]) == (dtype != torch.float32)


if __name__ == "__main__":
    every_case = sys.argv[2] == "all"
    if sys.argv[1] == "values":
        check_attention(every_case)
        check_draws()
        check_dequantising()
        check_nf4_products()
    else:
        check_builds(every_case)
        check_nf4_builds(every_case)
