"""Where a user's code makes ranks differ, all of them raise, and none returns a wrong number."""

import importlib
import logging
import re

import numpy as np
import pytest

import polyshard
from polyshard_conformance.checks import assert_close, random
from tests import oracle
from tests.helpers import long, one_backend, read_spec
from tests.models.own_modules import X, mlp, native_parameter

pytestmark = pytest.mark.slow

IDS = np.arange(12).reshape(2, 6)


def refused(message, function, *arguments, **named):
    with pytest.raises(ValueError, match=re.escape(message)):
        function(*arguments, **named)


def _calls(mesh, source):
    model, is_odd = polyshard.load(source, mesh), mesh.rank == mesh.size - 1
    for message, odd in {
        "input_ids has other values on rank": {"input_ids": IDS[::-1].copy()},
        "input_ids is of shape (2, 6) on rank": {"input_ids": IDS[:1], "labels": IDS[:1]},
        "labels has other values": {"labels": IDS + 1},
        "attention_mask is None on rank": {"attention_mask": IDS >= 0},
    }.items():
        inputs = {"input_ids": IDS, "labels": IDS} | (odd if is_odd else {})
        refused(message, model, **inputs)
        refused(message, polyshard.forward_backward, model, **inputs)
    refused("prompt 2 has other values", polyshard.generate, model, [[1], [2, 3 + is_odd]])
    refused("max_new_tokens is 1 on", polyshard.generate, model, [[1]], max_new_tokens=1 + is_odd)
    inputs = {"input_ids": IDS, "labels": IDS, "micro_batch_size": 1 + is_odd}
    refused("micro_batch_size is 1 on rank", polyshard.forward_backward, model, **inputs)
    model.train() if is_odd else model.eval()
    refused("model.training is False on rank", model, IDS, labels=IDS)
    model.eval()
    same = mesh.backend.tensor(IDS.astype(np.int32))
    output = model(same, labels=IDS.tolist()) if is_odd else model(input_ids=IDS, labels=IDS)
    return mesh.backend.numpy(output.loss)


@pytest.mark.layouts("tp=2", "pp=2", one_backend("cp=2"), long("tp=2,pp=2"), long("tp=2,dp=2"))
def test_the_ranks_of_a_replica_must_make_the_same_call(ranks, layout, saved):
    expected = oracle.call(oracle.load(saved("llama")), input_ids=IDS, labels=IDS).loss.item()
    losses = ranks.run(layout, _calls, saved("llama"))
    assert_close(losses, [expected] * len(losses))


def _models(mesh, source):
    ops, spec = mesh.backend, read_spec(source)
    refused("seed is 0 on rank 0 and 1 on rank 1", polyshard.build, spec, mesh, seed=mesh.rank)
    wider = spec.model_copy(update={"intermediate_size": 8 + mesh.rank})
    refused("intermediate_size is 8 on rank 0 and 9", polyshard.build, wider, mesh)

    class Scaled(ops.Module):
        def __init__(self, inner, seed):
            super().__init__()
            self.inner, self.gain = inner, native_parameter(ops, 16, seed)

        def forward(self, x):
            return self.inner(x) * self.gain

    model, alike = polyshard.load(source, mesh), polyshard.load(source, mesh)
    model.model.norm = Scaled(model.model.norm, mesh.rank)
    alike.model.norm = Scaled(alike.model.norm, 0)
    if mesh.tp.size > 1:
        refused("argument hidden of a LMHead has other values on rank 1", model, IDS)
    else:
        assert_close(*(ops.numpy(each(IDS, labels=IDS).loss) for each in (model, alike)), 0)
        model = polyshard.load(source, mesh)
        model.declared()[0].initialise(seed=mesh.rank)
        refused("load one model on every rank", model, IDS, labels=IDS)
        if mesh.rank == 0:  # without a loss, a replica needs no other
            assert tuple(model(IDS).logits.shape) == (2, 6, 32)


@pytest.mark.layouts("dp=2", "tp=2")
def test_ranks_must_have_one_model(ranks, layout, saved):
    assert ranks.run(layout, _models, saved("llama")) == [None, None]


def _own_modules(mesh):
    ops, x = mesh.backend, mesh.backend.tensor(X)
    refused("argument x of a ColumnParallelLinear has other", mlp(mesh, seed=mesh.rank), x)
    refused("is of shape (3, 4) on rank 0 and of shape (2, 4)", mlp(mesh), x[mesh.rank :])
    module = mlp(mesh, last_seed=mesh.rank)
    refused("last has other values on rank 1", polyshard.gather_state_dict, module)
    kind = OSError if ops.name == "paddle" else ValueError  # it rewraps a backward pass's errors
    with pytest.raises(kind, match="the gradient that reaches a RowParallelLinear has other"):
        module(x).sum().backward()
    table = polyshard.VocabParallelEmbedding(mesh, 16, 4)
    refused("argument input_ids of a VocabParallelEmbedding", table, input_ids=IDS + mesh.rank)
    labels = ops.tensor(np.arange(3) + mesh.rank)
    refused("argument labels of a ParallelCross", polyshard.ParallelCrossEntropy(mesh), x, labels)
    module = mlp(mesh)
    module(x).sum().backward()
    return polyshard.clip_grad_norm(module, np.inf)


def test_the_modules_around_a_parallel_layer_must_be_alike(ranks):
    first, second = ranks.run("tp=2", _own_modules)
    assert first == second > 0


def _data_parallel(mesh, source):
    framework = importlib.import_module(mesh.backend.name)
    is_paddle = mesh.backend.name == "paddle"
    wrap = framework.DataParallel if is_paddle else framework.nn.parallel.DistributedDataParallel
    for module, x in ((mlp(mesh, inner=6), X), (polyshard.load(source, mesh), IDS)):
        with pytest.raises(ValueError, match="DistributedDataParallel"):
            wrap(module)(mesh.backend.tensor(x))


def test_the_frameworks_data_parallelism_is_refused_over_shards(ranks, saved):
    assert ranks.run("tp=2", _data_parallel, saved("llama")) == [None, None]


def _drawn_alike(mesh):
    ops, module, messages = mesh.backend, mlp(mesh, inner=6), []
    ops.assign(module.up.weight, random(6, 4).astype(np.float32))
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("polyshard").addHandler(handler)
    try:
        return tuple(module(ops.tensor(X)).shape), messages
    finally:
        logging.getLogger("polyshard").removeHandler(handler)


def test_shards_that_a_user_has_drawn_alike_get_only_a_warning(ranks):
    for shape, (message,) in ranks.run("tp=2", _drawn_alike):
        assert shape == (3, 4)
        assert "ranks [0, 1] hold the same shard" in message


def _experts(mesh, source):
    import torch

    spec = read_spec(source).model_copy(update={"num_local_experts": 4})
    model = polyshard.build(spec, mesh)
    whole = polyshard.gather_state_dict(model)
    refused("hold the same shard", torch.nn.parallel.DistributedDataParallel(model), IDS)
    model = polyshard.build(spec, mesh)
    alike = {k: x[: len(x) // 4].repeat(4, 1) for k, x in whole.items() if "experts" in k}
    polyshard.load_state_dict(model, whole | alike)
    return tuple(model(IDS).logits.shape[:2])


def test_ranks_hold_the_same_experts_only_if_they_were_loaded_so(torch_ranks, saved):
    assert torch_ranks.run("dp=2,ep=2", _experts, saved("mixtral")) == [IDS.shape] * 2
