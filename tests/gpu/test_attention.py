"""Every attention kernel that the device has, against fp64."""

from dataclasses import replace

import pytest

from polyshard_conformance.attention_cases import Case
from polyshard_conformance.checks import assert_close

pytestmark = pytest.mark.gpu

CHOSEN = [
    Case((256, 256), (256, 256)),
    Case((65,), (577,), backward=False),  # its last block of queries has one
    Case((65,), (577,), bias="shared", backward=False),
    Case((1, 1, 1), (150, 33, 7), backward=False),
    Case((65, 9), (140, 9), backward=False),
    Case((65, 9), (140, 9), kv_heads=1, group=16, backward=False),  # as in latent attention
    Case((300, 300), (300, 300), window=100),
    Case((65, 1), (164, 100), window=100, backward=False),  # a chunk of a prompt
    Case((256, 256), (256, 256), has_sinks=True),
    Case((150, 33), (150, 33), window=40, has_sinks=True),
    Case((65, 9), (140, 9), backward=False, has_sinks=True),
    Case((150, 33), (150, 33), kv_heads=1, group=4, dim=512),  # too wide for FlashAttention
    Case((65, 9), (140, 9), kv_heads=1, group=4, dim=512, backward=False),
    Case((150, 33), (150, 33), window=40, softcap=0.7),
]
# FlexAttention is compiled for each variant, so it gets only the three that models send to it.
FOR_FLEX = [
    CHOSEN[-1],
    Case((150, 33), (150, 33), p=0.3),
    Case((150, 33), (150, 33), p=0.3, has_sinks=True),
]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("float16", 5e-3), ("bfloat16", 4e-2)]
)
def test_every_kernel_equals_fp64(mesh, dtype, tolerance):
    import torch

    kernels, convert = mesh.attend.kernels, lambda x: x.to(getattr(torch, dtype))
    cases = [*CHOSEN, *map(Case.draw, range(60 if mesh.backend.on_gpu else 4))]
    # Compiling portable dropout for every shape is left to the kernels' own step.
    cases = [replace(case, p=0.0) for case in cases]
    served, wrong = dict.fromkeys(kernels, 0), {}
    for name, kernel in kernels.items():
        try:  # so that one kernel's fault does not hide another's
            for case in FOR_FLEX if name == "flex" else cases:
                served[name] += replace(case, dim=max(case.dim, 64)).check(
                    kernel, convert, tolerance
                )
        except (AssertionError, RuntimeError) as error:
            wrong[name] = str(error)[:1500]
    assert not wrong
    assert served["sdpa"] > 0
    assert served["efficient"] > 0 or not mesh.backend.on_gpu


def test_a_kernels_own_dropout_follows_its_seed(mesh):
    import torch

    call, _ = Case((70, 9), (70, 9), dim=64, p=0.5).call(mesh.backend, torch.Tensor.bfloat16)
    first, again, kept = (
        mesh.backend.numpy(mesh.attend(replace(call, dropout=dropout)))
        for dropout in [replace(call.dropout, native_seed=1)] * 2 + [None]
    )
    assert_close(first, again, 0)
    assert abs(first - kept).max() > 0.1
