"""FLA's kernels without a GPU: `values` and `models` interpret them, and `builds` compiles them.

This is a program of its own, since Triton decides whether to interpret when it is imported.
"""

import os
import sys
from unittest import mock

os.environ["TRITON_INTERPRET"] = str(int(sys.argv[1] != "builds"))

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner

from polyshard.backends.torch import recurrent
from polyshard.core.backend import KERNELS
from polyshard.core.kernels.declaration import Inputs
from polyshard_conformance.test_kernels import assert_equals_fp64
from tests.gpu import cases
from tests.helpers import as_if_on_a_gpu

SERVED = "causal_conv", "recurrence", "recurrence_prefill", "recurrence_step"


def prepare():
    """Give FLA tensors on the CPU, and have it take the first of each kernel's tilings."""
    # Before there is a driver, or FLA would ask CUDA for the GPU's name.
    from fla.ops.common import chunk_delta_h, chunk_h

    if triton.knobs.runtime.interpret:
        chunk_h.range = chunk_delta_h.range = lambda *ends: map(Counter, range(*ends))
    recurrent.is_reachable = lambda x: True
    Autotuner.prune_configs = lambda tuner, named: tuner.configs[:1]
    Autotuner._bench = lambda *arguments, **named: [0.0]
    Autotuner.check_disk_cache = lambda tuner, key, configs, tune: tune()


class Counter(int):
    """A loop's counter, which is a tensor in a compiled kernel and an int in the interpreter."""

    def to(self, dtype):
        return triton.language.full([], int(self), dtype)


def check_values():
    """In bf16 the interpreter's products are wrong, so fp16 stands for both 16-bit types."""
    ops = as_if_on_a_gpu("torch", (9, 0)).backend
    for name in SERVED:
        assert_equals_fp64(ops, name, "fp16")
    assert ops._logged_choices == {f"{name}: {recurrent.NAME}" for name in SERVED}


def check_models():
    """Train and sample in fp16, against the CPU's fp32."""
    for name in cases.RECURRENT:
        with cases.on_the_device() as mesh, cases.counted_steps(captures=False):
            errors = cases.gradient_errors(mesh, name, "fp16")
            samples = cases.sampled(mesh, name, {"temperature": 1.0, "max_new_tokens": 3}, "fp16")
        print(name, max(errors.values()), cases.likelihood_error(name, samples))
        assert max(errors.values()) < 0.01, errors
        assert cases.likelihood_error(name, samples) < 0.005
        assert mesh.backend._logged_choices == {f"{name}: {recurrent.NAME}" for name in SERVED}


def check_builds():
    ops = as_if_on_a_gpu("torch", (9, 0)).backend
    built, run = set(), triton.JITFunction.run
    driver = mock.Mock(get_current_device=lambda: 0)
    driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(driver)

    def build(kernel, *arguments, warmup, **named):
        built.add(run(kernel, *arguments, warmup=True, **named).name)

    with mock.patch.object(triton.JITFunction, "run", build):
        for name in SERVED:
            KERNELS[name].check(ops, Inputs(ops, "bf16"))
    assert {"chunk_bwd_kernel_dqkwg", "causal_conv1d_bwd_kernel"} < built


if __name__ == "__main__":
    prepare()
    {"values": check_values, "models": check_models, "builds": check_builds}[sys.argv[1]]()
