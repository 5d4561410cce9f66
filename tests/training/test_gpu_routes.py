"""The routes that save a GPU time in a training step change no gradient."""

import numpy as np
import pytest

import polyshard
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import Sample, shift
from polyshard.core.batch.step import Step
from polyshard.core.nn.dropout import Dropout
from polyshard.core.optim.muon import newton_schulz
from polyshard_conformance.checks import assert_close, random
from polyshard_conformance.ranks import degrees
from tests.gpu.cases import ALL_SPECS, batch_for, cpu_mesh, samples, trainer_of
from tests.helpers import as_if_on_a_gpu, merge, shards


def _gradients(mesh, name, parallel, options, sums_in_matmuls):
    """In fp32, where the two routes differ only by rounding that is too small to hide a fault."""
    trainer = trainer_of(mesh, name, parallel, micro_batch_size=1, **options)
    trainer.sums_in_matmuls = sums_in_matmuls
    trainer.forward_backward(1, batch_for(trainer, name))
    return shards(trainer.grads)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "name", "parallel", "options"),
    [
        ("tp=1", "gpt2", {}, {"recompute": True}),
        ("tp=1", "t5", {}, {}),
        ("tp=1", "deepseek", {}, {"objective": "dpo"}),
        ("tp=1", "llama", {}, {"freeze": ["model.embed_tokens", "*norm"]}),
        ("tp=2", "llama", {"sequence": True}, {}),
        ("tp=4", "llama", {}, {}),  # which share KV heads
        ("pp=2", "gemma3", {"schedule": "zero-bubble"}, {}),
        ("dp=2", "llama", {"zero": 3}, {}),
    ],
)
def test_gradients_summed_inside_their_matmuls_are_autograds(
    torch_ranks, layout, name, parallel, options
):
    settings = name, degrees(layout) | parallel, options
    ours, autograds = (merge(torch_ranks.run(layout, _gradients, *settings, on)) for on in (1, 0))
    assert_close(ours, autograds)


@pytest.fixture
def gpu_routes():
    """A mesh with an H100's routes, but for attention and the compiler."""
    import torch

    with torch.compiler.set_stance("force_eager"):
        yield as_if_on_a_gpu("torch", (9, 0), attention="blockwise")


@pytest.mark.parametrize(("precision", "matrices"), [("bf16", 8), ("fp32", 0)])
def test_a_16_bit_run_on_a_gpu_sums_them_so(gpu_routes, precision, matrices):
    trainer, by_autograd = trainer_of(gpu_routes, "llama", precision=precision), set()
    for p in trainer.masters.parameters.values():
        p.tensor.register_hook(lambda grad, name=p.name: by_autograd.add(name))
    trainer.forward_backward(1, samples("llama"))
    assert len(trainer.grads) == len(trainer.masters.parameters) == len(by_autograd) + matrices


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"label_smoothing": 0.1}),
        ("gemma2", {"label_smoothing": 0.1}),  # whose cap would lift a padding of -inf
        ("llama", {"objective": "dpo"}),
        ("llama", {"lora": {"r": 3, "targets": ["lm_head"]}}),
    ],
)
def test_the_heads_matmuls_are_aligned_for_an_odd_vocabulary(gpu_routes, name, options, kernels):
    if kernels == "plain":
        ops = gpu_routes.backend
        ops.__class__, ops.is_fused = ops.with_plain_kernels(), False
    vocabulary, results = ALL_SPECS[name].vocab_size, []
    assert vocabulary % 8
    for mesh in (cpu_mesh(), gpu_routes):
        trainer = trainer_of(mesh, name, **options)
        batch, real, logits = batch_for(trainer, name), mesh.backend.cross_entropy, []
        mesh.backend.cross_entropy = lambda x, *rest: logits.append(x) or real(x, *rest)  # noqa: B023
        loss = trainer.forward_backward(1, batch)
        results.append(merge([shards(trainer.grads)]) | {"loss": loss})
    assert {(x.shape[1], x.stride(0)) for x in logits} == {(vocabulary, 128)}
    assert_close(*results)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.03), ("fp16", 0.005)])
def test_muon_iterates_in_the_runs_precision(precision, tolerance):
    ops, values = cpu_mesh().backend, random(96, 200) * 1e-6  # whose squares fp16 cannot hold
    ours, exact = (
        ops.numpy(newton_schulz(ops, ops.tensor(values), p)) for p in (precision, "fp32")
    )
    assert tolerance / 10 < np.linalg.norm(ours - exact) / np.linalg.norm(exact) < tolerance

    trainer = trainer_of(cpu_mesh(), "llama", precision=precision, optimizer="muon")
    trainer.scaler.scale = 1.0
    loss, types, matmul = (
        trainer.forward_backward(1, samples("llama")),
        set(),
        trainer.model.ops.matmul,
    )
    trainer.model.ops.matmul = lambda a, b, **options: types.add(a.dtype) or matmul(a, b, **options)
    trainer.update(1, loss)
    assert types == {trainer.model.some_weight().dtype}


@pytest.mark.slow
@pytest.mark.parametrize("dropout", ["portable", pytest.param("native", marks=pytest.mark.long)])
def test_loras_dropout_breaks_no_compiled_graph(dropout):
    import torch

    graphs, mesh = [], polyshard.init("torch", device="cpu")
    mesh.backend.compile = lambda layer: layer.compile(
        backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True
    )
    torch.compiler.reset()
    options = {"lora": {"r": 4, "dropout": 0.5}, "dropout": dropout, "micro_batch_size": 1}
    compiled, eager = (trainer_of(mesh, "llama", compile=on, **options) for on in (True, False))
    for number, ids in enumerate(map(np.arange, (9, 10, 13, 11)), 1):
        sample = Sample.from_positions(0, ids, ids, shift(ids))
        ours, theirs = (trainer.take_step(number, [sample]) for trainer in (compiled, eager))
        assert_close([ours.loss, ours.grad_norm], [theirs.loss, theirs.grad_norm])
    # For the first length and then for any, with and without a gradient for the layer's input.
    assert len(graphs) == 4


@pytest.mark.parametrize("dropout", ["portable", "native"])
def test_a_mask_drawn_ahead_suits_an_input_of_another_type(dropout):
    """LoRA's factors may be in fp32 beside 16-bit activations."""
    import torch

    layer, batch = Dropout(cpu_mesh(), 0.5), Batch.of(samples("llama"), Step(dropout=dropout))
    x = torch.ones(batch.tokens, 8, dtype=torch.bfloat16)
    ahead = layer.apply_mask(layer.draw(batch, 8, x.float()), x)
    assert ahead.dtype == x.dtype
    assert torch.equal(ahead, layer(x, batch))
