"""The example BERT trains as transformers' does, with either head, under parallel layouts."""

import sys
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard_conformance.checks import assert_close
from tests import oracle
from tests.helpers import gradients, merge, one_backend, run_on, shards

EXAMPLE = Path(__file__).parents[2] / "examples" / "bert_plugin"
SIZES = {"vocab_size": 37, "hidden_size": 18, "num_attention_heads": 3, "intermediate_size": 11}
SIZES |= {"num_hidden_layers": 3, "max_position_embeddings": 16, "initializer_range": 0.3}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
IDS = np.array([[2, 9, 4, 17, 8, 36, 3], [2, 7, 21, 3, 0, 0, 0]])
INPUTS = {"input_ids": IDS, "attention_mask": IDS > 0, "token_type_ids": (IDS % 4 == 1) * 1}
HEADS = {
    "BertForMaskedLM": ({}, np.where(IDS > 7, 36 - IDS, -100)),
    "BertForSequenceClassification": ({"num_labels": 3}, np.array([2, 1])),
}
RATE, STEPS = 0.1, 3


def bert(**fields):
    if str(EXAMPLE) not in sys.path:
        sys.path.append(str(EXAMPLE))
    from polyshard_bert import BertSpec

    return BertSpec(**SIZES, **fields)


def _train(mesh, fields, labels):
    ops, model = mesh.backend, polyshard.build(bert(**fields), mesh)
    start, losses = shards(model.declared()), []
    for step in range(STEPS):
        out = model(**INPUTS, labels=labels, output_hidden_states=True)
        out.loss.backward()
        losses.append(ops.numpy(out.loss))
        if step == 0:
            first, states = gradients(model), np.stack([ops.numpy(x) for x in out.hidden_states])
        for p in model.declared():
            with ops.no_grad():
                ops.overwrite(p.tensor, p.tensor - ops.take_grad(p.tensor) * RATE)
    return start, first, shards(model.declared()), losses, states


def under_their_names(tensors):
    return {name.replace("decoder.bias", "bias"): x for name, x in tensors.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["tp=1", "tp=2,pp=2", one_backend("cp=2"), one_backend("tp=2,sequence")]
)
@pytest.mark.parametrize("head", HEADS)
def test_a_tiny_bert_trains_as_in_transformers(ranks, head, layout):
    import torch
    import transformers

    fields, labels = HEADS[head]
    results = run_on(ranks, layout, _train, fields | NO_DROPOUT, labels)
    start, first, last = (under_their_names(merge(each[i] for each in results)) for i in range(3))

    config = transformers.BertConfig(**SIZES, **fields, **NO_DROPOUT)
    model = getattr(transformers, head)(config).double()
    for name, p in model.named_parameters():
        p.data = torch.tensor(start[name]).double()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for step in range(STEPS):
        out = oracle.call(model, **INPUTS, labels=labels, output_hidden_states=True)
        out.loss.backward()
        assert_close(results[-1][3][step], out.loss.item())
        if step == 0:
            assert_close(first, oracle.gradients(model))
            states = torch.stack(out.hidden_states).detach().numpy() * (IDS > 0)[..., None]
            assert_close(results[0][4], states)
        optimizer.step()
        optimizer.zero_grad()
    assert_close(last, {name: p.detach().numpy() for name, p in model.named_parameters()})


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize("layout", ["tp=2,sequence", "cp=2"])
def test_its_dropout_is_the_same_under_every_layout(ranks, layout):
    fields, labels = HEADS["BertForSequenceClassification"]
    fields = fields | {"classifier_dropout": 0.5}
    (alone,) = ranks.run("tp=1", _train, fields, labels)
    results = run_on(ranks, layout, _train, fields, labels)
    assert_close(results[0][3], alone[3])
    assert_close(merge(each[1] for each in results), merge([alone[1]]))


@pytest.mark.one_backend
def test_a_token_type_outside_the_table_is_refused(mesh):
    with pytest.raises(ValueError, match="token_type_ids must be integers from 0 to 1"):
        polyshard.build(bert(), mesh)(IDS, token_type_ids=IDS)
