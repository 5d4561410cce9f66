"""The GPU code paths, as far as a machine without a GPU can follow them."""

import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.core.attention.call import Call, Sequences
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.cache import Cache
from polyshard.core.batch.sample import Sample
from polyshard.core.batch.step import Step
from polyshard_conformance.attention_cases import Case
from polyshard_conformance.fixtures import BACKENDS
from polyshard_conformance.test_kernels import assert_equals_fp64
from tests.helpers import as_if_on_a_gpu, long, recorded

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Triton and CUDA builds are Linux's")


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("draws", ["2", long("12")])
def test_flash_attn_equals_fp64_under_tritons_interpreter(draws):
    command = [sys.executable, "-m", "tests.backends.interpreted_flash_attn", draws]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr[-3000:]


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("cases", ["few", long("all")])
@pytest.mark.parametrize("check", ["values", "builds"])
def test_our_triton_kernels_equal_fp64_and_build_for_gpus(check, cases):
    command = [sys.executable, "-m", "tests.backends.triton_kernels", check, cases]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.skipif(find_spec("fla") is None, reason="it needs the extra `fla`")
@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("check", ["values", "models", "builds"])
def test_flash_linear_attention_equals_fp64_and_builds_for_gpus(check):
    command = [sys.executable, "-m", "tests.backends.interpreted_fla", check]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=1800
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize(
    ("capability", "precision", "obstacle", "reason"),
    [
        ((7, 5), "fp16", {}, "needs a GPU of compute capability 8.0 or more"),
        ((8, 0), "fp32", {"_fla_obstacle": None}, "is used only in 16 bits"),
    ],
)
def test_a_gpus_recurrence_says_once_why_it_is_plain(
    monkeypatch, caplog, capability, precision, obstacle, reason
):
    from polyshard.backends.torch import recurrent

    monkeypatch.setattr(recurrent, "is_reachable", lambda x: True)
    ops = as_if_on_a_gpu("torch", capability).backend
    vars(ops).update(obstacle)
    with caplog.at_level("INFO", "polyshard"):
        assert_equals_fp64(ops, "recurrence", precision)
    assert caplog.messages == [f"recurrence: plain (flash-linear-attention {reason})"]


def test_sdpas_gpu_layouts_equal_fp64():
    sdpa = as_if_on_a_gpu("torch").attend.kernels["sdpa"]
    cases = (replace(Case.draw(seed, longest=40), window=None, softcap=None) for seed in range(100))
    assert sum(case.check(sdpa) for case in cases) > 50


@on_linux
@pytest.mark.parametrize(
    ("dtype", "attention", "used"),
    [
        ("float32", "auto", {"efficient"}),
        ("bfloat16", "auto", {"varlen"}),
        ("float16", "blockwise", {"blockwise"}),
    ],
)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text"])
def test_the_cuda_path_runs_on_fake_tensors(monkeypatch, kind, dtype, attention, used):
    """Fake tensors refuse any operation that mixes devices."""
    import torch
    from torch._subclasses import FakeTensorMode

    from polyshard.backends.torch import ragged as kernels

    real = kernels.optional  # a GPU machine may have flash-attn, which has a test of its own
    monkeypatch.setattr(kernels, "optional", lambda name: None if "flash" in name else real(name))
    mesh = as_if_on_a_gpu("torch", attention=attention)
    mesh.backend.device = "cuda:0"
    common = {"vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    specs = {
        "llama": polyshard.LlamaSpec(**common, intermediate_size=32, num_key_value_heads=2),
        "gemma3_text": polyshard.Gemma3TextSpec(
            **common, head_dim=16, sliding_window=2, sliding_window_pattern=2
        ),
        "gpt2": polyshard.GPT2Spec(**common, attn_pdrop=0.0),
    }
    ids, mask = np.arange(12).reshape(2, 6), np.array([[1] * 6, [0, 1, 1, 0, 1, 0]])
    with FakeTensorMode(), torch.no_grad():
        model = polyshard.build(specs[kind], mesh)
        for module in model.modules():
            for name, p in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(p.to(getattr(torch, dtype))))
        outputs = [model(ids, mask).logits, model(ids, mask, labels=ids).loss]
        cache, slots = Cache(mesh.backend), (0, 1)
        for span in (np.arange(3), np.arange(3, 5), np.arange(5, 6)):
            samples = [Sample.from_positions(slot, span, span) for slot in slots]
            batch = Batch.of(samples, Step(), cache=cache.prefill(slots, [len(span)] * 2))
            outputs.append(model.run(batch))
    assert [tuple(x.shape) for x in outputs] == [(2, 6, 50), (), (2, 50), (2, 50), (2, 50)]
    assert all(x.is_cuda for x in outputs)
    if (kind, dtype) == ("gemma3_text", "float32"):  # for which no fused kernel has a window
        used = used | {"blockwise"}
    if (kind, attention) == ("gemma3_text", "auto"):  # a window over gaps in a row is a bias
        used = used | {"sdpa"}
    assert {kernel.name for kernel in mesh.attend.chosen.values()} == used


@on_linux
@pytest.mark.parametrize(("name", "dtype"), [("varlen", "bfloat16"), ("efficient", "float32")])
def test_sinks_run_on_fake_tensors(name, dtype):
    import torch
    from torch._subclasses import FakeTensorMode

    kernel = as_if_on_a_gpu("torch").attend.kernels[name]
    like = {"device": "cuda:0", "dtype": getattr(torch, dtype)}
    with FakeTensorMode(), torch.no_grad():
        q, sinks = torch.empty(14, 4, 16, **like), torch.empty(4, **like)
        out = kernel(Call(q, q, q, Sequences((5, 9), (5, 9)), 0.3, sinks=sinks))
    assert (out.shape, out.dtype, out.device) == (q.shape, q.dtype, q.device)


@on_linux
def test_an_array_reaches_the_gpu_through_pinned_memory_without_blocking():
    import torch
    from torch._subclasses import FakeTensorMode

    ops = as_if_on_a_gpu("torch").backend
    ops.device = "cuda:0"
    with FakeTensorMode(), recorded(torch.empty, torch.Tensor.to) as calls:
        assert ops.tensor(np.arange(5)).is_cuda
    (_, allocation), (_, copy) = calls
    assert allocation["pin_memory"]
    assert copy["non_blocking"]


MISSING_KERNEL = {
    "paddle": r"kernel.*flash_attn_unpadded",
    "oneflow": r"(?s)Cannot find the kernel.*(fused_multi_head_attention_inference|rms_norm)",
}


@pytest.mark.parametrize("name", [name for name in MISSING_KERNEL if name in BACKENDS])
@pytest.mark.parametrize("queries", [(5, 9), (1, 1)])
def test_calls_get_as_far_as_the_lookup_of_their_cuda_kernel(name, queries):
    """By then the framework has parsed the arguments, and checked their types and shapes."""
    ops = as_if_on_a_gpu(name).backend
    half = ops.tensor(np.zeros(1, np.float16))
    case = Case(queries, (5, 9), backward=False)
    with pytest.raises(Exception, match=MISSING_KERNEL[name]):
        case.check(ops.attention_kernels()[0], lambda x: ops.cast(x, half))
    if name == "oneflow":
        with pytest.raises(Exception, match=MISSING_KERNEL[name]):
            ops.rms_norm(ops.zeros([2, 8], half), ops.zeros([8], half), 1e-6)
