"""Every model on the device, against itself on the CPU."""

import numpy as np
import pytest

import polyshard
from polyshard.core.nn.loss import LMHead
from polyshard.core.pipeline.executor import Executor
from polyshard.testing import compare_modules
from polyshard_conformance.checks import assert_close
from polyshard_conformance.ranks import DEVICE
from tests import ports
from tests.gpu.cases import ROWS, SPECS, TUNINGS, batch_for, merged, on_the_cpu, train, trainer_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_training_equals_the_cpus(name, kernels):
    mesh = polyshard.init("torch", device=DEVICE, kernels=kernels)
    assert_close(merged([train(mesh, name)]), on_the_cpu(name))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"precision": "bf16"}),
        ("gemma2", {"precision": "bf16"}),
        ("gemma3", {"precision": "bf16"}),
        ("gpt2", {"precision": "bf16", "recompute": True}),
        ("seq2seq", {"precision": "bf16"}),
        ("mixtral", {"precision": "bf16"}),
        ("deepseek", {"precision": "bf16", "recompute": True}),
    ],
)
def test_bf16_tracks_the_cpus_fp32(mesh, name, options):
    metrics, _ = train(mesh, name, None, options)
    assert_close(metrics, on_the_cpu(name)["metrics"], 0.02)


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_tuning_equals_the_cpus(mesh, name, tuning):
    assert_close(merged([train(mesh, name, None, TUNINGS[tuning])]), on_the_cpu(name, tuning))


def test_tuning_experts_equals_the_cpus(mesh):
    ours = merged([train(mesh, "mixtral", None, TUNINGS["all-three"])])
    assert_close(ours, on_the_cpu("mixtral", "all-three"))


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_tuning_in_mixed_precision_tracks_the_cpus_fp32(mesh, tuning, precision):
    metrics, _ = train(mesh, "llama", None, TUNINGS[tuning] | {"precision": precision})
    assert_close(metrics, on_the_cpu("llama", tuning)["metrics"], 0.02)


@pytest.mark.parametrize("tuning", ["dpo", "all-three"])
def test_dpo_in_several_chunks_of_logits_equals_the_cpus_in_one(mesh, monkeypatch, tuning):
    expected = on_the_cpu("llama", tuning)
    monkeypatch.setattr(LMHead, "_chunk", lambda head: 100)
    assert_close(merged([train(mesh, "llama", None, TUNINGS[tuning])]), expected)


def test_native_dropout_repeats(mesh):
    assert_close(*(merged([train(mesh, "gpt2", None, {"dropout": "native"})]) for _ in range(2)))


@pytest.mark.parametrize(
    ("name", "tuning"), [("gemma3", None), *(("llama", tuning) for tuning in [None, *TUNINGS])]
)
def test_micro_batches_and_updates_never_make_the_host_wait(mesh, monkeypatch, name, tuning):
    import torch

    def watched(function):
        def call(*arguments):
            watch("error")
            try:
                function(*arguments)
            finally:
                watch("default")

        return call

    watch = torch.cuda.set_sync_debug_mode if mesh.backend.on_gpu else lambda mode: None
    trainer = trainer_of(mesh, name, precision="bf16", **TUNINGS.get(tuning, {}))
    first = trainer.step(1, batch := batch_for(trainer, name))  # which compiles
    monkeypatch.setattr(Executor, "run", watched(Executor.run))
    monkeypatch.setattr(trainer.masters, "update", watched(trainer.masters.update))
    assert trainer.step(2, batch).loss < first.loss


def test_the_host_waits_at_most_once_in_a_layer_of_experts(mesh, monkeypatch):
    ops, waits, trainer = mesh.backend, [], trainer_of(mesh, "mixtral", precision="bf16")
    numpy = ops.numpy
    monkeypatch.setattr(ops, "numpy", lambda x: waits.append(x) or numpy(x))
    trainer.step(1, batch_for(trainer, "mixtral"))
    # Two for the metrics, and without the fused kernel one for each layer and micro-batch.
    assert len(waits) == 2 + 2 * 2 * (ops.capability[0] not in (9, 10))


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2", "t5", "deepseek"])
@pytest.mark.parametrize("sampling", [{}, {"top_k": 20, "top_p": 0.9, "temperature": 0.8}])
def test_generation_equals_the_cpus(mesh, name, sampling):
    meshes = mesh, polyshard.init("torch", device="cpu")
    options = {"max_new_tokens": 8, "prefill_chunk": 64} | sampling
    ours, cpus = (
        polyshard.generate(polyshard.build(SPECS[name], m), ROWS, **options) for m in meshes
    )
    assert ours == cpus
    assert len({tuple(ids) for ids in cpus}) > 1


@pytest.mark.parametrize("how", ["load", "autocast"])
@pytest.mark.parametrize("name", ["llama", "deepseek"])
def test_a_users_own_loop_in_bf16(mesh, how, name, tmp_path):
    import torch

    model = polyshard.build(SPECS[name], mesh).eval()
    ids = torch.tensor(np.stack([ROWS[0][:70], ROWS[2]]), device=mesh.device)
    mask = np.arange(70) < np.array([[70], [20]])
    expected = model(ids, mask, labels=ids).loss.item()
    if how == "load":
        polyshard.save(model, tmp_path / "saved")
        model = polyshard.load(tmp_path / "saved", mesh, precision="bf16")
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=how == "autocast"):
        loss = model(ids, mask, labels=ids).loss
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=0.01)
    assert 0 < polyshard.clip_grad_norm(model, 1.0) < np.inf
    generated = polyshard.generate(model, ROWS, max_new_tokens=3, prefill_chunk=64)
    assert [len(new) for new in generated] == [3] * 4


def test_a_state_dict_from_the_cpu_loads_on_the_device(mesh):
    cpus = polyshard.build(SPECS["llama"], polyshard.init("torch", device="cpu"), seed=1)
    polyshard.load_state_dict(model := polyshard.build(SPECS["llama"], mesh), cpus.state_dict())
    for name, x in polyshard.gather_state_dict(model).items():
        assert x.cpu().equal(cpus.state_dict()[name])


@pytest.mark.parametrize(("fault", "first"), [("", None), ("no residual", "block")])
def test_a_port_on_the_device_is_compared_with_the_cpus(mesh, monkeypatch, fault, first):
    f = ports.framework("torch")
    monkeypatch.setattr(f.top.backends.cudnn, "allow_tf32", False)
    port = ports.convnet(f, fault).to(mesh.device)
    assert compare_modules(ports.convnet(f), port, ports.INPUTS[ports.convnet]).first == first
