"""Recurrent layers on the device in bf16, by flash-linear-attention where that is installed."""

from importlib.util import find_spec

import pytest

from polyshard.core.pipeline.executor import Executor
from polyshard_conformance.checks import assert_close
from polyshard_conformance.ranks import DEVICE
from tests.gpu.cases import (
    RECURRENT,
    batch_for,
    counted_steps,
    gradient_errors,
    likelihood_error,
    never_waiting,
    on_the_cpu,
    sampled,
    train,
    trainer_of,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", RECURRENT)
def test_training_tracks_the_cpus_fp32(device_mesh, name):
    errors = gradient_errors(device_mesh, name)
    # The gradient of a head's decay is one sum, whose terms nearly cancel.
    limits = {key: 0.15 if key.endswith(("dt_bias", "A_log")) else 0.05 for key in errors}
    assert {key: error for key, error in errors.items() if not error < limits[key]} == {}
    metrics, _ = train(device_mesh, name, None, {"precision": "bf16", "recompute": True})
    assert_close(metrics, on_the_cpu(name)["metrics"], 0.02)


@pytest.mark.parametrize("name", RECURRENT)
def test_every_step_is_captured_and_samples_by_the_cpus_likelihoods(device_mesh, name):
    with counted_steps() as steps:
        samples = sampled(device_mesh, name, {"temperature": 1.0, "n": 3}, "bf16")
    assert steps == {"replayed": 19}
    assert likelihood_error(name, samples) < 0.05


def test_a_micro_batch_of_the_delta_rule_never_makes_the_host_wait(device_mesh, monkeypatch):
    trainer = trainer_of(device_mesh, "qwen3_5", precision="bf16")
    first = trainer.take_step(1, batch := batch_for(trainer, "qwen3_5"))  # which compiles and tunes
    monkeypatch.setattr(Executor, "run", never_waiting(device_mesh, Executor.run))
    assert trainer.take_step(2, batch).loss < first.loss


def test_flash_linear_attention_serves_where_it_is_installed(device_mesh, caplog):
    if DEVICE == "cpu" or find_spec("fla") is None:
        pytest.skip("it needs a GPU and flash-linear-attention")
    with caplog.at_level("INFO", "polyshard"):
        sampled(device_mesh, "qwen3_5", {}, "bf16")
    for kernel in ("causal_conv", "recurrence_prefill", "recurrence_step"):
        assert f"{kernel}: flash-linear-attention" in caplog.messages
