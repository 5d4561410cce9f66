"""PyTorch on a GPU, against fp64 and against itself on a CPU. Needs only torch and pytest.

Each test has a CPU twin in the ordinary suite, so that the tests themselves are known to work.
"""

from dataclasses import replace

import numpy as np
import pytest

import polyshard
from polyshard.core.batch import Sample, shift
from polyshard.training.config import TrainConfig
from polyshard.training.trainer import Trainer
from polyshard_conformance.attention_cases import Case
from polyshard_conformance.checks import assert_close, assert_differentiates_like, random
from tests.helpers import merge, shards

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

COMMON = {"vocab_size": 101, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SPECS = [
    polyshard.LlamaSpec(
        **COMMON, intermediate_size=96, num_key_value_heads=2, initializer_range=0.1
    ),
    polyshard.GPT2Spec(**COMMON, initializer_range=0.1),
]
ROWS = [np.random.default_rng(n).integers(0, 101, n) for n in (150, 33, 33, 7)]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("float16", 5e-3), ("bfloat16", 4e-2)]
)
def test_every_kernel_equals_fp64(device, dtype, tolerance):
    import torch

    kernels = polyshard.init("torch", device=device).attend.kernels
    served = dict.fromkeys(kernels, 0)
    for seed in range(60 if device == "cuda" else 8):
        case = replace(Case.draw(seed), dim=64)
        for name, kernel in kernels.items():
            served[name] += case.check(kernel, lambda x: x.to(getattr(torch, dtype)), tolerance)
    print(served)
    assert served["sdpa"] > 0


def test_rms_norm(device):
    ops = polyshard.init("torch", device=device).backend
    assert_differentiates_like(
        ops,
        lambda x, weight: ops.rms_norm(x, weight, 1e-5),
        lambda t, x, weight: t.nn.functional.rms_norm(x, [96], weight, 1e-5),
        random(33, 96),
        random(96),
    )


def train(device, spec, dropout="portable"):
    config = TrainConfig(lr=1e-3, eps=1e-5, dropout=dropout)
    trainer = Trainer(polyshard.build(spec, polyshard.init("torch", device=device)), config)
    samples = [Sample(i, ids, np.arange(len(ids)), shift(ids)) for i, ids in enumerate(ROWS)]
    metrics = [trainer.step(number, samples) for number in (1, 2, 3)]
    return {"metrics": [(m.loss, m.grad_norm) for m in metrics]} | merge(
        [shards(trainer.masters.weights)]
    )


@pytest.mark.parametrize("spec", SPECS)
def test_training_equals_the_cpus(device, spec):
    assert_close(train(device, spec), train("cpu", spec))


def test_native_dropout_repeats(device):
    assert_close(train(device, SPECS[1], "native"), train(device, SPECS[1], "native"))


@pytest.mark.parametrize("spec", SPECS)
def test_generation_equals_the_cpus(device, spec):
    models = [polyshard.build(spec, polyshard.init("torch", device=d)) for d in (device, "cpu")]
    ours, cpus = (
        polyshard.generate(m, ROWS, max_new_tokens=8, prefill_chunk=64, top_k=5) for m in models
    )
    assert ours == cpus


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("how", ["cast", "autocast"])
def test_bf16_tracks_fp32(device, spec, how):
    import torch

    model = polyshard.build(spec, polyshard.init("torch", device=device)).eval()
    ids = torch.tensor(np.stack([ROWS[0][:33], ROWS[1]]), device=device)
    mask = (torch.arange(33, device=device) < torch.tensor([[33], [20]], device=device)).long()
    expected = model(ids, mask, labels=ids).loss.item()
    with torch.autocast(device, torch.bfloat16, enabled=how == "autocast"):
        loss = (model.bfloat16() if how == "cast" else model)(ids, mask, labels=ids).loss
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=0.01)
    assert all(p.grad.isfinite().all() for p in model.parameters())
    assert [
        len(new) for new in polyshard.generate(model, ROWS, max_new_tokens=3, prefill_chunk=64)
    ] == [3] * 4
