"""Our Triton kernels without a GPU: `values` interprets them, and `builds` compiles them.

This is a program of its own, since Triton decides whether to interpret when it is imported.
"""

import os
import sys
from functools import partial
from unittest import mock

os.environ["TRITON_INTERPRET"] = str(int(sys.argv[1] == "values"))

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

import polyshard
from polyshard.backends.torch import gumbel, paged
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


if __name__ == "__main__":
    every_case = sys.argv[2] == "all"
    if sys.argv[1] == "values":
        check_attention(every_case)
        check_draws()
    else:
        check_builds(every_case)
