"""`model(...)` and `.backward()` behave like transformers', whatever the layout."""

import numpy as np
import pytest

import polyshard
from polyshard_conformance.checks import assert_close
from tests import oracle
from tests.helpers import long, merge, shards

IDS = np.random.default_rng(0).integers(0, 32, (4, 8))
MASK = np.array([[1] * 8, [1] * 5 + [0] * 3, [0] * 3 + [1] * 5, [1, 1, 0, 0, 1, 1, 1, 0]])
# Padding neither predicts nor is predicted.
LABELS = np.where(MASK & np.roll(MASK, 1, 1), IDS, -100)
LAYOUTS = ("tp=1", "pp=2", "dp=2", "tp=2,pp=2", "pp=2,dp=2", long("tp=4"))


def native(mesh, **arrays):
    """This replica's rows."""
    return {
        k: mesh.backend.tensor(np.split(v, mesh.dp.size)[mesh.dp.rank]) for k, v in arrays.items()
    }


def _loss_twice(mesh, source):
    model = polyshard.load(source, mesh)
    for share in (0.25, 0.75):  # gradients must accumulate, tied and replicated ones too
        loss = model(**native(mesh, input_ids=IDS, attention_mask=MASK, labels=LABELS)).loss
        (loss * share).backward()
    return mesh.backend.numpy(loss), shards(model.declared(), gradients=True)


@pytest.mark.layouts(*LAYOUTS)
@pytest.mark.parametrize("name", ["gpt2", "llama-odd"])
@pytest.mark.sampled
def test_loss_and_its_backward(ranks, layout, saved, name):
    reference = oracle.load(saved(name))
    expected = oracle.call(reference, input_ids=IDS, attention_mask=MASK, labels=LABELS).loss
    expected.backward()
    losses, grads = zip(*ranks.run(layout, _loss_twice, saved(name)), strict=True)
    assert_close(losses, [expected.item()] * len(losses))
    assert_close(merge(grads), oracle.gradients(reference))


def _logits(mesh, source):
    model, inputs = polyshard.load(source, mesh), native(mesh, input_ids=IDS, attention_mask=MASK)
    with mesh.backend.no_grad():
        unrecorded = model(**inputs).logits
    logits = model(**inputs).logits
    (logits * logits).mean().backward()
    assert_close(mesh.backend.numpy(unrecorded), mesh.backend.numpy(logits))
    rows = np.split(np.arange(4), mesh.dp.size)[mesh.dp.rank]
    return rows, mesh.backend.numpy(logits), shards(model.declared(), gradients=True)


@pytest.mark.layouts(*LAYOUTS)
@pytest.mark.parametrize("name", ["gpt2", "llama-odd"])
@pytest.mark.sampled
def test_logits_and_a_loss_of_the_users_own(ranks, layout, saved, name):
    reference = oracle.load(saved(name))
    expected = oracle.call(reference, input_ids=IDS, attention_mask=MASK).logits
    expected = expected * expected.new_tensor(MASK[..., None])
    expected.square().mean().backward()
    results = ranks.run(layout, _logits, saved(name))
    for rows, logits, _ in results:
        assert_close(logits, expected.detach().numpy()[rows])
    assert_close(merge(r[2] for r in results), oracle.gradients(reference))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_with_its_own_positions_a_padded_row_equals_the_row_alone(mesh, ops, saved, name):
    model, mask = polyshard.load(saved(name), mesh), np.array([[0, 0, 1, 1]])
    padded = model([[-7, 99, 4, 5]], mask, position_ids=mask.cumsum(1) - 1).logits
    assert_close(ops.numpy(padded)[:, 2:], ops.numpy(model([[4, 5]]).logits))


def test_labels_that_are_all_ignored_give_zero(mesh, ops, saved):
    model = polyshard.load(saved("llama"), mesh)
    loss = model(IDS, labels=np.full_like(IDS, -100)).loss
    loss.backward()
    assert ops.numpy(loss) == 0
    assert not any(
        grad.any() for grad in merge([shards(model.declared(), gradients=True)]).values()
    )


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": [[1, 32]]}, "token id 32 is outside the vocabulary of 32"),
        ({"input_ids": [[1.0, 2.0]]}, "must be an integer"),
        ({"input_ids": [1, 2]}, r"give \[batch, length\]"),
        ({"input_ids": [[1] * 17]}, "is 17, beyond the model's 16 positions"),
        ({"input_ids": [[1, 2]], "labels": [[1, -1]]}, "label -1 is outside"),
        ({"input_ids": [[1, 2]], "labels": [[1]]}, r"labels has shape \(1, 1\).*\(1, 2\)"),
        ({"input_ids": [[1, 2]], "attention_mask": [[[1, 1]]]}, "attention_mask has shape"),
        ({"input_ids": [[1, 2]], "attention_mask": [[0, -1e9]]}, "1 at tokens and 0 at padding"),
        ({"input_ids": [[1, 2]], "position_ids": [[-1, 0]]}, "integers from 0"),
    ],
)
def test_bad_inputs_are_named(mesh, saved, inputs, message):
    with pytest.raises(ValueError, match=message):
        polyshard.load(saved("gpt2"), mesh)(**inputs)
