"""The flash-attn kernel on a CPU: the real package, with its Triton kernels interpreted.

This is a program of its own, since Triton decides whether to interpret when it is imported.
"""

import os
import sys
from dataclasses import replace

import pytest

os.environ.update(TRITON_INTERPRET="1", FLASH_ATTENTION_TRITON_AMD_ENABLE="TRUE")

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

import polyshard
from polyshard_conformance.attention_cases import Case


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", 80, 32)


def kernel():
    triton.runtime.driver.set_active(Driver())
    from flash_attn import flash_attn_interface as interface

    for name in ("forward", "backward", "varlen_forward", "varlen_backward"):
        op = getattr(interface, f"_flash_attn_{name}")
        op.register_kernel("cpu")(op._init_fn)
    mesh = polyshard.init("torch", device="cpu")
    mesh.backend.on_gpu, mesh.backend.capability = True, (8, 0)
    return mesh.attend.kernels["flash-attn"]


def check_the_sweep(flash, draws):
    plain = {"bias": None, "p": 0.0, "window": None, "softcap": None}
    cases = [
        Case((7, 7), (7, 7)),  # the dense call
        Case((5, 9), (5, 9)),  # the ragged one
        Case((2, 3), (5, 9)),
        Case((4, 2), (3, 6), causal=False),
        Case((1, 1), (5, 9), backward=False),
        Case((5, 9), (5, 9), has_sinks=True),
        *(replace(Case.draw(seed, longest=40), **plain) for seed in range(draws)),
    ]
    for case in cases:
        assert case.check(flash, torch.Tensor.half, 5e-3), case


def check_windows_and_caps(flash):
    """Check that the Triton kernels, which ignore both, refuse them, and what CUDA's would get."""
    from flash_attn.flash_attn_interface import flash_attn_gpu as kernels

    class Reached(Exception):
        pass

    def reach(*arguments):
        raise Reached(*(x for x in arguments if type(x) in (int, float)))

    kernels.fwd = kernels.varlen_fwd = reach
    for case in Case((7, 7), (7, 7)), Case((5, 9), (5, 9)), Case((7,), (7,), has_sinks=True):
        case = replace(case, window=4, softcap=0.7, backward=False)
        assert not case.check(flash, torch.Tensor.half)
        with pytest.raises(Reached, match=r"0\.3, 3, 0, 0\.7"):  # scale, before, after, cap
            flash(case.call(flash.ops, torch.Tensor.half)[0])


def check_native_dropout(flash):
    case = Case((5, 9), (5, 9), p=0.5, backward=False)
    call, _ = case.call(flash.ops, torch.Tensor.half)
    dropped = flash(replace(call, dropout=replace(call.dropout, native_seed=1)))
    assert dropped.isfinite().all()
    assert not np.allclose(dropped, flash(replace(call, dropout=None)), atol=0.05)


if __name__ == "__main__":
    flash = kernel()
    check_the_sweep(flash, draws=int(sys.argv[1]))
    check_native_dropout(flash)
    check_windows_and_caps(flash)
