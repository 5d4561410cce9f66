"""Generation on the device: its steps are CUDA graphs, and give the tokens of every other way."""

import pytest

import polyshard
from polyshard_conformance.checks import assert_close
from polyshard_conformance.ranks import DEVICE
from tests import oracle
from tests.gpu.cases import ROWS, SPECS, counted_steps, cpu_mesh, likelihood_error, sampled

pytestmark = pytest.mark.gpu

FAMILIES = ["llama", "gpt2", "t5-odd", "qwen3", "gemma2", "gemma3_text", "olmo2", "ernie4_5"]
FAMILIES += ["qwen3_5_text", "gemma4_text", "ministral3", "muse_glimmer_text"]
PROMPTS = [[5, 9, 2, 30, 17, 4, 11], [8], [21, 6, 6], [8], [14, 2, 7]]
SAMPLINGS = {
    "greedy": {},
    "filtered": {"top_k": 20, "top_p": 0.9, "temperature": 0.8, "n": 3},
    "penalised": {"min_p": 0.05, "repetition_penalty": 1.3, "n": 2, "batch_size": 5},
}


def assert_same(ours, theirs):
    assert [x.ids for x in ours] == [x.ids for x in theirs]
    assert_close([x.logprobs for x in ours], [x.logprobs for x in theirs], 1e-4)


@pytest.mark.parametrize("name", [*FAMILIES, "deepseek_v3", "gpt_oss", "qwen3_next", "nemotron_h"])
def test_greedy_tokens_equal_transformers(device_mesh, saved, name):
    from polyshard.tools.parity.oracle.loading import without_gpu_packages

    with without_gpu_packages():
        theirs = oracle.load(saved(name))
    model = polyshard.load(saved(name), device_mesh, precision="fp32")
    with counted_steps() as steps:
        ours = polyshard.generate(model, PROMPTS, max_new_tokens=9, prefill_chunk=3)
    assert ours == oracle.greedy(theirs, PROMPTS, 9)
    assert bool(steps["replayed"]) == (name in FAMILIES)  # in fp32 the host counts experts' rows


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "t5", "qwen3_5"])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_captured_steps_equal_uncaptured_ones_and_the_cpus(device_mesh, name, sampling):
    with counted_steps() as steps:
        captured = sampled(device_mesh, name, SAMPLINGS[sampling])
    assert steps["replayed"] > 2 * steps["plain"]  # a shape that hardly recurs is not captured
    assert not steps["refused"]
    with counted_steps(captures=False) as steps:
        assert_same(captured, sampled(device_mesh, name, SAMPLINGS[sampling]))
    assert steps["plain"] > steps["replayed"] == 0
    assert_same(captured, sampled(cpu_mesh(), name, SAMPLINGS[sampling]))
    assert len({tuple(x.ids) for x in captured}) > 1


@pytest.mark.parametrize(
    ("name", "n"), [("llama", 20), ("mixtral", 1), ("gpt_oss", 1), ("deepseek", 1)]
)
def test_every_step_is_captured_in_bf16(device_mesh, name, n):
    """80 rows take the compiled kernels. Rounding may change a token, but hardly its likelihood."""
    if name != "llama" and device_mesh.backend.capability[0] not in (9, 10):
        pytest.skip("the host counts experts' rows on this GPU")
    with counted_steps() as steps:
        samples = sampled(device_mesh, name, {"temperature": 1.0, "n": n}, "bf16")
    assert steps == {"replayed": 19}
    assert likelihood_error(name, samples[::n]) < 0.05


def test_a_replay_never_makes_the_host_wait(device_mesh, monkeypatch):
    import torch

    from polyshard.generation.steps import Steps

    def watched(*arguments, run=Steps._run):
        watch("error")
        try:
            return run(*arguments)
        finally:
            watch("default")

    watch = torch.cuda.set_sync_debug_mode if DEVICE != "cpu" else lambda mode: None
    monkeypatch.setattr(Steps, "_run", watched)
    with counted_steps() as steps:
        sampled(device_mesh, "llama", SAMPLINGS["filtered"])
    assert steps == {"replayed": 19}


def test_generations_leave_no_memory_behind(device_mesh):
    import torch

    model, used = polyshard.build(SPECS["llama"], device_mesh), []
    for _ in range(4):
        polyshard.generate(model, ROWS, max_new_tokens=8, end_tokens=[])
        assert not device_mesh.backend._graphs
        used.append(torch.cuda.memory_allocated())
    assert used[-1] <= used[1]
