"""What a token must not see: the future, padding, and other documents."""

import numpy as np
import pytest

import polyshard
from polyshard_conformance.checks import assert_close
from tests import oracle
from tests.helpers import merge, shards

IDS = np.arange(8)[None] + 4
PACKED = np.array([[0, 1, 2, 0, 1, 2, 3, 4]])


@pytest.mark.parametrize("attention", ["auto", "blockwise"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "gpt2-dropout", "llama-dropout"])
@pytest.mark.parametrize("mask", [[1] * 8, [0, 0, 1, 1, 0, 1, 1, 1]])
def test_changing_the_last_token_moves_no_earlier_logit(backend, saved, attention, name, mask):
    mesh, results = polyshard.init(backend, device="cpu", attention=attention), []
    for last in (1, 2):
        model = polyshard.load(saved(name), mesh)
        model.train()
        results.append(mesh.backend.numpy(model([[*IDS[0, :-1], last]], [mask]).logits)[0])
    assert np.array_equal(results[0][:-1], results[1][:-1])
    assert not np.allclose(results[0][-1], results[1][-1])


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_changing_one_packed_document_leaves_the_other(mesh, ops, saved, name):
    model = polyshard.load(saved(name), mesh)
    first, changed = (
        ops.numpy(model(x, position_ids=PACKED).logits) for x in (IDS, IDS * (IDS > 6))
    )
    assert np.array_equal(first[:, 3:], changed[:, 3:])
    assert_close(first[:, 3:], ops.numpy(model(IDS[:, 3:]).logits))


def _packed_loss(mesh, source):
    model = polyshard.load(source, mesh)
    loss = model(IDS, position_ids=PACKED, labels=IDS).loss
    loss.backward()
    return mesh.backend.numpy(loss), shards(model.declared(), gradients=True)


@pytest.mark.layouts("tp=1", "tp=2,pp=2")
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_packed_documents_train_as_separate_rows(ranks, layout, saved, name):
    reference = oracle.load(saved(name))
    a, b = (oracle.call(reference, input_ids=x, labels=x).loss for x in (IDS[:, :3], IDS[:, 3:]))
    (expected := (2 * a + 4 * b) / 6).backward()
    losses, grads = zip(*ranks.run(layout, _packed_loss, saved(name)), strict=True)
    assert_close(losses[0], expected.item())
    assert_close(merge(grads), oracle.gradients(reference))


def test_layers_see_real_tokens_only(mesh, backend, saved):
    model, rows = polyshard.load(saved("llama"), mesh), []
    for layer in model.model.layers:
        register = (
            layer.register_forward_post_hook if backend == "paddle" else layer.register_forward_hook
        )
        register(lambda module, inputs, output: rows.append(output.shape[0]))
    model(IDS.reshape(2, 4), [[0, 1, 0, 1], [1, 0, 0, 0]])
    assert rows == [3, 3]
