"""GRPO and distillation on the device, against the CPU."""

from unittest import mock

import numpy as np
import pytest

import polyshard
from polyshard.core.pipeline.executor import Executor
from polyshard.data.prompt_sets import PromptRow, prompt_sample
from polyshard.data.row_kinds import Rows
from polyshard_conformance.checks import assert_close
from polyshard_conformance.ranks import degrees
from tests.gpu.cases import (
    DECODER,
    ROWS,
    counted_steps,
    cpu_mesh,
    never_waiting,
    samples,
    trainer_of,
)
from tests.helpers import merge, shards

pytestmark = pytest.mark.gpu

GAP = "sampling/sampling_logp_difference/mean"


def mean_id(completion_ids, **others):
    return [np.mean(ids) / 100 for ids in completion_ids]


# A micro-batch has about 160 targets, which is enough for the compiled kernels.
GRPO = {"objective": "grpo", "rewards": [f"{__file__}:mean_id"], "temperature": 0.8}
GRPO |= {"num_generations": 4, "max_completion_length": 20}
AGAIN = {"kl_coef": 0.1, "num_iterations": 2}
VARIANTS = {
    "plain": GRPO,
    "kl-sequence": GRPO | AGAIN | {"importance_sampling_level": "sequence"},
    "qlora-kl": GRPO | {"lora": {"r": 5, "quantize": "nf4"}, "kl_coef": 0.1},
    "lora-kl-muon": GRPO | {"lora": {"r": 5}, "kl_coef": 0.1, "optimizer": "muon"},
}


@pytest.fixture(scope="module")
def distill(tmp_path_factory):
    """Its teacher has capped logits, another width and a larger vocabulary than any student."""
    folder = tmp_path_factory.mktemp("teacher") / "model"
    sizes = {"vocab_size": 107, "hidden_size": 48, "initializer_range": 0.3}
    spec = polyshard.Gemma2Spec(**DECODER | sizes, final_logit_softcapping=4.0)
    polyshard.save(polyshard.build(spec, cpu_mesh()), folder)
    return {"objective": "distill", "teacher": str(folder), "temperature": 0.8}


def batch_for(trainer):
    if trainer.objective.rows is not Rows.PROMPTS:
        return samples("llama")
    return [
        prompt_sample(trainer.model.spec, i, ids, PromptRow(f"row {i}", ids.tolist(), 20))
        for i, ids in enumerate(ROWS)
    ]


def train(mesh, name, options, parallel=None):
    """Return the figures of three steps, and this rank's weights after them."""
    trainer = trainer_of(mesh, name, parallel, **options)
    lines = [trainer.take_step(number, batch_for(trainer)).as_line() for number in (1, 2, 3)]
    return lines, shards(trainer.masters.weights)


def assert_same_run(ranks, name, options):
    """Any other token would change the mean reward, or the loss and the number of targets."""
    expected, weights = train(cpu_mesh(), name, options)
    keys = ["reward", "entropy"] if options["objective"] == "grpo" else ["loss"]
    for key in [*keys, "grad_norm", "targets"]:
        assert_close([x[key] for x in ranks[0][0]], [x[key] for x in expected])
    assert_close(merge([pieces for _, pieces in ranks]), merge([weights]))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_grpo_samples_in_graphs_and_equals_the_cpus(device_mesh, name, variant):
    with counted_steps() as steps:
        ours = train(device_mesh, name, VARIANTS[variant])
    assert steps["replayed"] > 2 * steps["plain"]
    assert not steps["refused"]
    assert max(line[GAP] for line in ours[0]) < 1e-4
    assert_same_run([ours], name, VARIANTS[variant])


@pytest.mark.parametrize("lora", [None, {"r": 5}])
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_in_bf16_the_sampler_follows_the_trainer_and_the_reference_stays(device_mesh, name, lora):
    """The updates are so large that a graph with stale weights would widen the gap."""
    options = GRPO | {"precision": "bf16", "kl_coef": 0.1, "lr": 0.02, "lora": lora}
    with counted_steps() as steps:
        lines, _ = train(device_mesh, name, options | {"warmup_steps": 0})
    assert steps["replayed"] or name == "mixtral"  # whose experts only some GPUs can capture
    assert 0 < max(line[GAP] for line in lines) < 0.05
    assert lines[0]["kl"] < 1e-3
    assert lines[-1]["kl"] > 0.05


def test_grpo_leaves_no_graph_or_memory_behind(device_mesh):
    import torch

    trainer, used = trainer_of(device_mesh, "llama", precision="bf16", **GRPO, kl_coef=0.1), []
    for number in range(1, 6):
        trainer.take_step(number, batch_for(trainer))
        assert not device_mesh.backend._graphs
        used.append(torch.cuda.memory_allocated())
    assert used[-1] <= max(used[1:3])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("gemma2", {"distill_beta": 1.0, "lora": {"r": 5}}),
        ("mixtral", {"distill_beta": 0.3, "optimizer": "muon"}),
        ("llama", {"distill_beta": 1.0, "on_policy": 1.0}),
    ],
)
def test_distillation_equals_the_cpus(device_mesh, distill, name, options):
    with mock.patch("polyshard.core.nn.lm_head.rows_per_chunk", return_value=100):  # two chunks
        ours = train(device_mesh, name, distill | options)
    assert_same_run([ours], name, distill | options)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_distillation_in_bf16_tracks_the_cpus_fp32(device_mesh, distill, beta):
    options = distill | {"distill_beta": beta}
    ours, _ = train(device_mesh, "llama", options | {"precision": "bf16"})
    exact, _ = train(cpu_mesh(), "llama", options)
    for key in ("loss", "grad_norm"):
        assert_close([x[key] for x in ours], [x[key] for x in exact], 0.02)


@pytest.mark.parametrize("variant", [*VARIANTS, "distill"])
def test_no_training_reference_or_teachers_pass_makes_the_host_wait(device_mesh, distill, variant):
    trainer = trainer_of(device_mesh, "llama", precision="bf16", **VARIANTS.get(variant, distill))
    for number in (1, 2):  # which compile
        trainer.take_step(number, batch_for(trainer))
    with mock.patch.object(Executor, "run", never_waiting(device_mesh, Executor.run)):
        assert trainer.take_step(3, batch_for(trainer)).grad_norm > 0


@pytest.mark.parametrize("objective", ["grpo", "distill"])
@pytest.mark.parametrize(
    ("layout", "parallel"),
    [("tp=2", {"sequence": True}), ("pp=2", {}), ("dp=2", {"zero": 3}), ("cp=2", {})],
)
def test_two_ranks(ranks, distill, layout, parallel, objective):
    options = (GRPO | AGAIN if objective == "grpo" else distill) | {"micro_batch_size": 1}
    results = ranks.run(layout, train, "llama", options, degrees(layout) | parallel)
    assert_same_run(results, "llama", options)
