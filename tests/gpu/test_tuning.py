"""LoRA, DPO, Muon, reward models and classifiers on the device, against the CPU."""

import pytest

from polyshard_conformance.checks import assert_close
from tests.gpu.cases import (
    TUNINGS,
    merged,
    on_the_cpu,
    train,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_tuning_equals_the_cpus(device_mesh, name, tuning):
    assert_close(
        merged([train(device_mesh, name, None, TUNINGS[tuning])]), on_the_cpu(name, tuning)
    )


def test_tuning_experts_equals_the_cpus(device_mesh):
    ours = merged([train(device_mesh, "mixtral", None, TUNINGS["all-three"])])
    assert_close(ours, on_the_cpu("mixtral", "all-three"))


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_tuning_in_mixed_precision_tracks_the_cpus_fp32(device_mesh, tuning, precision):
    metrics, _ = train(device_mesh, "llama", None, TUNINGS[tuning] | {"precision": precision})
    assert_close(metrics, on_the_cpu("llama", tuning)["metrics"], 0.02)


@pytest.mark.parametrize("tuning", ["dpo", "all-three"])
def test_dpo_in_several_chunks_of_logits_equals_the_cpus_in_one(device_mesh, monkeypatch, tuning):
    expected = on_the_cpu("llama", tuning)
    monkeypatch.setattr("polyshard.core.nn.lm_head.rows_per_chunk", lambda ops, columns: 100)
    assert_close(merged([train(device_mesh, "llama", None, TUNINGS[tuning])]), expected)
