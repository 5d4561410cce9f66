"""Our Triton kernels without a GPU: `values` interprets them, and `builds` compiles them.

This is a program of its own, since Triton decides whether to interpret when it is imported.
"""

import os
import sys
from unittest import mock

os.environ["TRITON_INTERPRET"] = str(int(sys.argv[1] == "values"))

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from polyshard.backends.torch import paged
from polyshard_conformance.checks import assert_close
from polyshard_conformance.paged_cases import CASES, PagedCase

SHARED_MEMORY = 99 << 10  # for a program, on the least of the GPUs from compute capability 8.0 on


def attend(case, dtype, rows=slice(None)):
    q, keys, values, table, counts, bias = (
        x if x is None else torch.tensor(x, dtype=dtype if x.dtype.kind == "f" else None)
        for x in case.arrays()
    )
    options = case.SCALE, case.window, case.softcap, bias if bias is None else bias[rows]
    table = table[rows, : -(-counts[rows].max() // 16)]
    return paged.attention(q[rows], keys, values, table, counts[rows], *options)


def check_values(every_case):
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
    arguments = pool, None, table, counts, 1.0, None, None, None
    assert paged.attention(pool[-1:], *arguments).eq(3).all()
    assert paged.attention(pool[-1:] * np.nan, *arguments).isnan().all()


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
    every_option = {"window": 20, "softcap": 2.0, "has_bias": True}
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
    for case, dtype, capability in cases:
        within, joining = built(capability, lambda: attend(case, dtype))  # noqa: B023
        print(case.dim, dtype, capability, within.metadata.shared)
        assert max(within.metadata.shared, joining.metadata.shared) <= SHARED_MEMORY, case
        assert ("mma" in within.asm["ptx"]) == (dtype != torch.float32)  # which would be TF32


if __name__ == "__main__":
    {"values": check_values, "builds": check_builds}[sys.argv[1]](sys.argv[2] == "all")
