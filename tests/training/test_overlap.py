"""What a step sends to the device and between ranks, and when it waits for that."""

import copy
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import polyshard
import polyshard.plugins
from polyshard.core.group import ThroughHost
from polyshard.core.parallel import buckets
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline.buffers import buffer_turns
from polyshard_conformance.checks import assert_close
from polyshard_conformance.ranks import degrees
from tests.helpers import as_if_on_a_gpu, merge
from tests.training.test_scaling import SPECS, _train, alone, samples, trainer_of


def assert_equals_one_process(results, model):
    metrics, weights = zip(*results, strict=True)
    assert_close(metrics[0], alone(model)[0])
    assert_close(merge(weights), alone(model)[1])


@pytest.mark.parametrize("model", ["llama", "gpt2", "t5"])
@pytest.mark.sampled
def test_plain_kernels_change_nothing(backend, model):
    mesh = polyshard.init(backend, device="cpu", kernels="plain")
    assert_equals_one_process([_train(mesh, {"model": model})], model)


def on_gpus_routes(backend):
    """With kernels that a CPU has too."""
    return as_if_on_a_gpu(backend, (0, 0), kernels="plain", attention="blockwise")


@pytest.mark.parametrize("model", list(SPECS))
def test_the_routes_of_a_gpu_change_nothing(backend, model):
    assert_equals_one_process([_train(on_gpus_routes(backend), {"model": model})], model)


@pytest.mark.parametrize("model", ["llama", "t5"])
def test_they_generate_the_same_tokens(backend, mesh, model):
    prompts, options = [[1, 2, 3, 4, 5], [6, 7]], {"top_p": 0.9, "prefill_chunk": 3}
    on_gpu, on_cpu = (
        polyshard.generate(polyshard.build(SPECS[model], m), prompts, max_new_tokens=4, **options)
        for m in (on_gpus_routes(backend), mesh)
    )
    assert on_gpu == on_cpu


@pytest.mark.parametrize("model", ["llama", "gpt2", "seq2seq"])
def test_a_micro_batch_is_one_copy_to_the_device_and_a_step_one_back(backend, model):
    trainer, calls = trainer_of(on_gpus_routes(backend), model), Counter()
    ops = trainer.model.ops
    trainer.model.eval()  # each dropout layer sends its keys
    trainer.take_step(1, samples(model, 1, 3))
    for name in ("tensor", "numpy"):
        setattr(ops, name, lambda *x, n=name: calls.update([n]) or getattr(type(ops), n)(ops, *x))
    trainer.take_step(2, samples(model, 1, 3))
    assert calls == {"tensor": 3 + 1, "numpy": 1}  # the one more is for the gradient norm


def test_positions_outside_the_kept_tables_are_as_exact(mesh, ops):
    rope = polyshard.plugins.RotaryEmbedding(mesh, 4, 100.0, None)
    for positions in map(np.array, ([1, 0], [0, 700, 3], [5], [2, 10**9], [0.5, 1], [-2, 1])):
        cos, _ = rope(ops.tensor(np.zeros(1, np.float32)), positions)
        assert_close(ops.numpy(cos)[:, 0], np.cos(positions[:, None] * [1, 0.1, 1, 0.1]), 1e-7)


def _through_host(mesh, case):
    ops = copy.copy(mesh.backend)
    ops.through_host = True
    shared = Mesh.of(ops, mesh.layout)
    assert any(isinstance(group, ThroughHost) for group in (shared.tp, shared.pp, shared.dp))
    told = shared.pp.broadcast(ops.tensor(np.array([shared.pp.rank + 1.0], np.float32)), 0)
    assert ops.numpy(told).item() == 1
    return _train(shared, case)


@pytest.mark.layouts("tp=2,pp=2", "dp=2")
@pytest.mark.one_backend
def test_collectives_through_the_host_change_nothing(ranks, layout):
    case = {"model": "gpt2", "zero": 3, "sequence": True} | degrees(layout)
    assert_equals_one_process(ranks.run(layout, _through_host, case), "gpt2")


def _gathering(mesh):
    """In the first pass, the layers that run and those whose all-gathers begin, in order."""
    trainer, events = trainer_of(mesh, "gpt2", dp=2, zero=3), []
    model, layers = trainer.model, list(trainer.model.transformer.h)
    owners = {id(layer.mlp.c_fc.weight): i % 2 for i, layer in enumerate(layers)}

    def begin_all_gather(x, into):
        events.extend([f"gather into {owners[id(into)]}"] if id(into) in owners else [])
        return type(mesh.dp).begin_all_gather(mesh.dp, x, into)

    def run_block(block, *rest):
        events.extend([f"run {block.path[-1]}"] * block.is_layer)
        return type(model).run_block(model, block, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "ALONE", 0)
        patch.setitem(vars(mesh.dp), "begin_all_gather", begin_all_gather)
        patch.setitem(vars(model), "run_block", run_block)
        trainer.take_step(1, samples("gpt2", 1))
        return events[:6], _train(mesh, {"model": "gpt2", "dp": 2, "zero": 3, "recompute": True})


@pytest.mark.layouts("dp=2")
@pytest.mark.one_backend
def test_zero_3_prefetches_the_next_layer_straight_into_its_weights(ranks, layout):
    events, results = zip(*ranks.run(layout, _gathering), strict=True)
    order = ["gather into 0", "gather into 1", "run 0", "gather into 0", "run 1", "gather into 1"]
    assert events == (order, order)
    assert_equals_one_process(results, "gpt2")


def test_tied_layers_share_one_set_of_buffers():
    blocks = [block for block in SPECS["gpt2"].blocks() if block.is_layer]
    blocks[1] = replace(blocks[1], stored_as=blocks[0].path)
    assert buffer_turns(blocks)[:4] == [2, 2, 0, 1]


def _crossing(mesh):
    """Both send more than a socket holds before either receives, which blocking sends could not."""
    ops, link, peer = mesh.backend, mesh.pp, 1 - mesh.rank
    x = ops.tensor(np.full((2048, 2048), mesh.rank, np.float32))
    sent = link.begin_send(x, peer)
    received = link.begin_recv(x.shape, x, peer)()
    sent()
    return np.unique(ops.numpy(received)).tolist()


@pytest.mark.layouts("pp=2")
def test_torchs_sends_do_not_block(torch_ranks, layout):
    assert torch_ranks.run(layout, _crossing) == [[1], [0]]


@pytest.mark.parametrize("model", ["llama", "mixtral"])
def test_zero_bubble_leaves_every_matrix_to_the_second_half(mesh, ops, model):
    trainer, early = trainer_of(mesh, model, schedule="zero-bubble"), set()

    def after_first_half(block):
        early.update(p.name for p in trainer.held[block.path] if ops.grad(p.tensor) is not None)
        type(trainer).after_first_half(trainer, block)

    trainer.after_first_half = after_first_half
    trainer.forward_backward(1, samples(model, 1))
    assert len(trainer.grads) == len(trainer.model.declared())
    expected = {p.name for p in trainer.grads if len(p.shape) == 1} | {"model.embed_tokens.weight"}
    assert early == expected


def test_in_bf16_zero_bubble_rounds_as_1f1b_does():
    mesh = polyshard.init("torch", device="cpu")
    usual, split = (
        _train(mesh, {"model": "gpt2", "precision": "bf16", "schedule": schedule})[0]
        for schedule in ("1f1b", "zero-bubble")
    )
    assert_close(split, usual)
