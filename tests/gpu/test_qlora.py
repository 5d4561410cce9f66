"""QLoRA on the device. The files on tuning, layouts, waiting and compiling have more cases."""

import gc

import numpy as np
import pytest

import polyshard
from polyshard.core import nf4
from polyshard_conformance.checks import assert_close
from polyshard_conformance.ranks import DEVICE
from tests.gpu.cases import (
    DECODER,
    TUNINGS,
    counted_steps,
    cpu_mesh,
    likelihood_error,
    merged,
    on_the_cpu,
    sampled,
    train,
)

pytestmark = pytest.mark.gpu
needs_cuda = pytest.mark.skipif(DEVICE == "cpu", reason="it needs CUDA's allocator or its speed")

QLORA = {"r": 4, "quantize": "nf4"}


def packed_rows(rows, columns):
    values = np.random.default_rng(0).normal(size=rows * columns).astype(np.float32)
    values[:64] *= 1e-39  # for a subnormal scale
    indices, scales = nf4.quantise(values)
    starts, is_shifted = np.arange(rows) * columns, columns % nf4.BLOCK > 0
    return nf4.pack(indices.reshape(rows, -1), scales, starts, is_shifted=is_shifted)


@pytest.mark.parametrize("columns", [5, 704, 777])
def test_dequantised_values_equal_the_hosts_to_the_bit(device_mesh, columns):
    import torch

    ops, packed = device_mesh.backend, packed_rows(67, columns)
    for precision in ops.precisions():
        like = ops.parameter((1,), precision)
        expected = torch.tensor(nf4.unpack(packed, columns)).to(like.dtype)
        assert ops.dequantise(ops.tensor(packed), columns, like).cpu().equal(expected)


@needs_cuda
def test_a_stack_beyond_int32_is_dequantised_without_temporaries(device_mesh):
    import torch

    ops, columns = device_mesh.backend, 4096
    if ops.free_memory() < 8 << 30:
        pytest.skip("it needs 8 GiB")
    like, last = ops.parameter((1,), "fp16"), ops.tensor(packed_rows(8, columns))
    packed = torch.cat([last.new_zeros([(1 << 31) // columns, last.shape[1]]), last])
    expected = ops.dequantise(last, columns, like)
    torch.cuda.reset_peak_memory_stats()
    matrix = ops.dequantise(packed, columns, like)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert matrix[-8:].equal(expected)


@pytest.mark.parametrize("name", ["mixtral", "deepseek", "gpt_oss", "gpt2", "t5"])
def test_training_equals_the_cpus(device_mesh, name):
    assert_close(
        merged([train(device_mesh, name, None, TUNINGS["qlora"])]), on_the_cpu(name, "qlora")
    )


def test_experts_in_bf16_track_the_cpus_fp32(device_mesh):
    metrics, _ = train(device_mesh, "mixtral", None, TUNINGS["qlora"] | {"precision": "bf16"})
    assert_close(metrics, on_the_cpu("mixtral", "qlora")["metrics"], 0.02)


@pytest.mark.parametrize("n", [1, 6])  # with few rows and with more
def test_captured_steps_give_the_cpus_tokens(device_mesh, n):
    options = {"temperature": 0.8, "n": n}
    with counted_steps() as steps:
        ours = sampled(device_mesh, "llama", options, lora=QLORA)
    assert steps == {"replayed": 19}
    theirs = sampled(cpu_mesh(), "llama", options, lora=QLORA)
    assert [x.ids for x in ours] == [x.ids for x in theirs]
    assert_close([x.logprobs for x in ours], [x.logprobs for x in theirs], 1e-4)


@pytest.mark.parametrize("name", ["llama", "mixtral", "deepseek"])
def test_every_step_is_captured_in_bf16(device_mesh, name):
    if name != "llama" and device_mesh.backend.capability[0] not in (9, 10):
        pytest.skip("the host counts experts' rows on this GPU")
    with counted_steps() as steps:
        samples = sampled(device_mesh, name, {"temperature": 1.0}, "bf16", QLORA)
    assert steps == {"replayed": 19}
    assert likelihood_error(name, samples, QLORA) < 0.05


@pytest.fixture(scope="module")
def wide_base(tmp_path_factory):
    """A saved model whose weights are nearly all in its experts."""
    folder = tmp_path_factory.mktemp("base") / "model"
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_local_experts": 4}
    polyshard.save(polyshard.build(polyshard.MixtralSpec(**DECODER | sizes), cpu_mesh()), folder)
    return folder


def memory_of_loading(folder, mesh, lora):
    """Return the bytes of a model in bf16, and the most while it was loaded."""
    import torch

    if DEVICE == "cpu":
        model = polyshard.load(folder, mesh, precision="bf16", lora=lora)
        return sum(p.nbytes for p in model.parameters()), None
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = polyshard.load(folder, mesh, precision="bf16", lora=lora)
    return torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before


def test_the_base_takes_at_most_three_tenths_of_bf16s_memory(device_mesh, wide_base):
    wide, _ = memory_of_loading(wide_base, device_mesh, None)
    held, _ = memory_of_loading(wide_base, device_mesh, QLORA | {"targets": ["q_proj"]})
    assert 0.28 * wide < held < 0.3 * wide


@needs_cuda
def test_loading_peaks_within_a_fifth_of_what_is_then_held(device_mesh, wide_base):
    held, peak = memory_of_loading(wide_base, device_mesh, QLORA)
    assert peak < 1.2 * held
