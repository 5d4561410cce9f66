"""Training in bf16 on the device, against fp32 on the CPU."""

import numpy as np
import pytest

import polyshard
from polyshard_conformance.checks import assert_close
from tests.gpu.cases import (
    ROWS,
    SPECS,
    gradient_errors,
    gradients,
    on_the_cpu,
    train,
    trainer_of,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"precision": "bf16"}),
        ("gemma2", {"precision": "bf16"}),
        ("gemma3", {"precision": "bf16"}),
        ("gemma4", {"precision": "bf16"}),
        ("gpt2", {"precision": "bf16", "recompute": True}),
        ("seq2seq", {"precision": "bf16"}),
        ("mixtral", {"precision": "bf16"}),
        ("gpt_oss", {"precision": "bf16"}),
        ("deepseek", {"precision": "bf16", "recompute": True}),
    ],
)
def test_bf16_tracks_the_cpus_fp32(device_mesh, name, options):
    metrics, _ = train(device_mesh, name, None, options)
    assert_close(metrics, on_the_cpu(name)["metrics"], 0.02)


@pytest.mark.parametrize("how", ["load", "autocast"])
@pytest.mark.parametrize("name", ["llama", "deepseek"])
def test_a_users_own_loop_in_bf16(device_mesh, how, name, tmp_path):
    import torch

    model = polyshard.build(SPECS[name], device_mesh).eval()
    ids = torch.tensor(np.stack([ROWS[0][:70], ROWS[2]]), device=device_mesh.device)
    mask = np.arange(70) < np.array([[70], [20]])
    expected = model(ids, mask, labels=ids).loss.item()
    if how == "load":
        polyshard.save(model, tmp_path / "saved")
        model = polyshard.load(tmp_path / "saved", device_mesh, precision="bf16")
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=how == "autocast"):
        loss = model(ids, mask, labels=ids).loss
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=0.01)
    assert 0 < polyshard.clip_grad_norm(model, 1.0) < np.inf
    generated = polyshard.generate(model, ROWS, max_new_tokens=3, prefill_chunk=64)
    assert [len(new) for new in generated] == [3] * 4


@pytest.mark.parametrize("name", ["odd-vocabulary", "gemma2", "gpt2"])
def test_each_gradient_tracks_the_cpus_fp32(device_mesh, name):
    """The loss would hardly show a wrong cap in Gemma 2, or a wrong dropout mask in GPT-2."""
    errors = gradient_errors(device_mesh, name)
    assert {key: error for key, error in errors.items() if not error < 0.05} == {}


def test_an_expert_without_tokens_gets_a_gradient_of_zero(device_mesh):
    trainer, idle = trainer_of(device_mesh, "deepseek", precision="bf16"), [0, 3, 7]
    gradients(trainer, "deepseek")  # which leaves other values than 0 in the memory that it frees
    (bias,) = trainer.load.biases.values()
    trainer.masters.shift(bias, np.isin(np.arange(8), idle).astype(np.float32) * -1)
    stacks = [x for key, x in gradients(trainer, "deepseek").items() if ".experts." in key]
    assert np.flatnonzero(trainer.load.counts[0] == 0).tolist() == idle
    assert len(stacks) == 2
    for stack in stacks:
        assert np.flatnonzero(~stack.reshape(8, -1).any(1)).tolist() == idle
