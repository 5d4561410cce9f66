"""The fused kernels, built for the CPU by the same compiler, and counted for a GPU."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from polyshard.core.backend import KERNELS
from polyshard.core.errors import RunError
from polyshard.core.kernels.declaration import Inputs
from polyshard_conformance.test_kernels import assert_equals_fp64
from tests.helpers import as_if_on_a_gpu, long

ROOT = Path(__file__).parents[2]
FUSED = {"swiglu", "swiglu_backward", "rope", "dropout", "scale", "row_statistics"}
FUSED |= {"logits_gradient", "logit_moments", "_fused_adamw_", "_foreach_norm", "_foreach_copy_"}
FUSED |= {"divergence_sums", "divergence_gradient"}


def operators(action):
    """Return the names of the operators that `action` calls."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.add(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    names = set()
    with Recorder():
        action()
    return names


def run_all(ops):
    return operators(lambda: [k.check(ops, Inputs(ops, "fp32")) for k in KERNELS.values()])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", long("bf16")])
def test_each_fused_kernel_equals_fp64(precision):
    ops = as_if_on_a_gpu("torch").backend
    for name in KERNELS:
        assert_equals_fp64(ops, name, precision)
    assert run_all(ops) >= FUSED


def test_plain_kernels_use_no_fused_operator():
    assert not run_all(as_if_on_a_gpu("torch", kernels="plain").backend) & FUSED


def test_a_machine_that_cannot_compile_is_told_so(monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert_equals_fp64(as_if_on_a_gpu("torch").backend, "swiglu", "fp32")
    assert caplog.messages == ["the compiled kernels are off, since Triton needs a C compiler"]


def test_missing_python_headers_are_named_as_the_obstacle(monkeypatch, tmp_path):
    from polyshard.backends.torch.fused import obstacle

    assert obstacle((9, 0)) is None
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    assert "python3-dev" in obstacle((9, 0))


@pytest.mark.slow
def test_a_compiler_that_fails_names_the_way_out():
    import torch

    ops = as_if_on_a_gpu("torch").backend
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}),
        pytest.raises(RunError, match=r"swiglu does not compile here .*; set kernels to 'plain'"),
    ):
        ops.swiglu(torch.ones(100, 26))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is Linux's")
def test_what_a_step_costs_a_gpu():
    command = [sys.executable, ROOT / "benchmarks/gpu_costs.py", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    rows = json.loads(done.stdout)
    packed = rows["a packed micro-batch"]
    assert (packed["attention calls"], packed["other copies"]) == (16, 1)
    assert 45e9 < packed["bytes"] < 53e9  # below that, the count would have missed something
    assert rows["a GPT-2 step"]["attention calls"] == 12
    assert rows["DeepSeek-V3 in bf16"]["copied"] < 1e6 < rows["LLaMA in fp32"]["copied"]
    assert rows["the rest of a step"]["blocking copies"] == 1
    # GRPO's has the passes of its reference and its sampler too, and distillation's a teacher's.
    assert [rows[f"{x}'s micro-batch"]["attention calls"] for x in ("GRPO", "distill")] == [3, 2]
    for kind in ("greedy", "sampled", "top-p", "every option"):
        token = rows[f"a token, {kind}"]
        assert token["launches"] == token["graph launches"] == token["blocking copies"] == 1
        assert token["attention calls"] == 16
        assert token["kernels in graphs"] > 16 * 10


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is Linux's")
def test_the_count_fails_where_decoding_is_not_captured():
    command = [sys.executable, ROOT / "benchmarks/gpu_costs.py", "--kernels=plain"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 1
    assert "a token, greedy launches no graph" in done.stderr
