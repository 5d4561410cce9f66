from dataclasses import replace

import numpy as np
import pytest

import polyshard
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import Sample
from polyshard.core.batch.step import Step
from polyshard.core.nn import chunked_loss
from polyshard.core.nn.lm_head import LMHead
from polyshard.objectives.next_token import NextToken
from polyshard_conformance.checks import assert_close, differentiate, leaf, random
from tests.helpers import long, merge, parameters_of, shards

LABELS = np.array([[1, 10, -100], [0, -100, 5]])


def _cross_entropy(mesh, logits, labels, upstream, options):
    ops = mesh.backend
    mine = leaf(ops, np.array_split(logits, mesh.tp.size, -1)[mesh.tp.rank])
    value = polyshard.ParallelCrossEntropy(mesh, **options)(mine, ops.tensor(labels))
    ops.backward([value], [ops.tensor(np.asarray(upstream, np.float32))])
    return ops.numpy(value), ops.numpy(ops.grad(mine))


@pytest.mark.layouts("tp=1", "tp=2", "tp=4")
@pytest.mark.parametrize(
    ("scale", "options"),
    [
        (1, {}),
        (1, {"label_smoothing": 0.1}),
        (1000, {"label_smoothing": 0.1}),
        (100, {"reduction": "none"}),  # targets more than 64 below the largest logit
        (1, {"reduction": "sum", "ignore_index": 5}),
    ],
)
def test_loss_and_gradient_equal_torchs(ranks, layout, scale, options):
    logits = random(2, 3, 11) * scale
    labels = np.where(LABELS < 0, options.get("ignore_index", -100), LABELS)
    value, upstream, (grad,) = differentiate(
        lambda t, x: t.nn.functional.cross_entropy(x.mT, t.tensor(labels), **options), logits
    )
    results = ranks.run(layout, _cross_entropy, logits, labels, upstream, options)
    for result in results:
        assert_close(result[0], value)
    assert_close(np.concatenate([result[1] for result in results], -1), grad)


@pytest.mark.layouts("tp=1", "tp=4")
@pytest.mark.parametrize("vocab_size", [8, 11])
def test_zero_logits_cost_the_log_of_the_vocabulary(ranks, layout, vocab_size):
    logits, labels = np.zeros((4, vocab_size), np.float32), np.array([1, 2, -100, -100])
    for value, _ in ranks.run(layout, _cross_entropy, logits, labels, 1, {}):
        assert_close(value, np.log(vocab_size))


def test_a_peaked_row_over_a_large_vocabulary(mesh):
    logits = random(1, 50_257)
    logits[0, 0] = 16
    value, _ = _cross_entropy(mesh, logits, np.array([0]), 1, {})
    assert_close(value, np.log(np.exp(logits.astype(float) - 16).sum()))


@pytest.mark.layouts("tp=1", "tp=2")
def test_masked_logits_give_no_nan(ranks, layout):
    logits = np.array([[0, 1, -np.inf, 0], [-np.inf, 0, -np.inf, 1]], np.float32)
    for value, grad in ranks.run(layout, _cross_entropy, logits, np.array([1, -100]), 1, {}):
        assert_close(value, np.log(2 + np.e) - 1)
        assert np.isfinite(grad).all()


def _masked(mesh, *arguments):
    """Run on the default kernel, and on PyTorch also on the fused one's operations."""
    results = [_cross_entropy(mesh, *arguments)]
    if mesh.backend.name == "torch":
        from polyshard.backends.torch import fused

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(mesh.backend, "cross_entropy", fused.cross_entropy)
            patch.setattr(fused, "compiled", lambda function: function)
            results.append(_cross_entropy(mesh, *arguments))
    return results


@pytest.mark.layouts("tp=1", "tp=2", long("tp=4"))
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_rank_may_hold_only_masked_logits(ranks, layout, smoothing):
    logits, labels = random(5, 8), np.array([5, 1, -100, 2, 0])
    logits[[0, 2, 3], :4] = logits[1, 4:] = -np.inf  # the fourth row's label is ruled out too
    options = {"reduction": "none", "label_smoothing": smoothing}
    value, upstream, (grad,) = differentiate(
        lambda t, x: t.nn.functional.cross_entropy(x, t.tensor(labels), **options), logits
    )
    finite = np.isfinite(value)
    for results in zip(*ranks.run(layout, _masked, logits, labels, upstream, options), strict=True):
        for losses, _ in results:
            assert_close(losses[finite], value[finite])
            assert np.isposinf(losses[~finite]).all()
        assert_close(np.concatenate([result[1] for result in results], -1), grad)


def test_no_labels_give_zero_and_not_nan(mesh):
    value, grad = _cross_entropy(mesh, random(2, 5), np.array([-100, -100]), 1, {})
    assert value == 0
    assert not grad.any()


def test_a_label_outside_the_vocabulary_is_refused(mesh):
    with pytest.raises(ValueError, match="label 5 is outside the vocabulary of 5"):
        _cross_entropy(mesh, random(2, 5), np.array([0, 5]), 1, {})


VOCAB, ROWS = 101, 2 * chunked_loss.CHUNK_ROWS + 90  # three chunks, the last one short
TARGETS = np.where(np.arange(ROWS) % 11, np.arange(ROWS) * 67 % VOCAB, -100)


def test_the_heads_gradient_in_bf16_does_not_worsen_with_the_number_of_chunks(monkeypatch):
    import torch

    mesh = replace(polyshard.init("torch", device="cpu"), precision="bf16")
    x, weight = (torch.tensor(random(n, 16)).bfloat16() for n in (1024, VOCAB))
    targets = np.arange(1024) * 67 % VOCAB
    exact = weight.double().requires_grad_()
    torch.nn.functional.cross_entropy(x.double() @ exact.T, torch.tensor(targets)).backward()

    def error(chunk):
        monkeypatch.setattr(chunked_loss, "CHUNK_ROWS", chunk)
        head = LMHead(mesh, 16, VOCAB, 0)
        head.weight.data.copy_(weight)
        batch = Batch.of(
            [Sample.from_positions(0, targets, targets, targets)],
            Step(objective=NextToken(), count=1024),
        )
        head(x, batch).backward()
        return ((head.weight.grad - exact.grad).norm() / exact.grad.norm()).item()

    monkeypatch.setattr(chunked_loss, "CHUNK_LOGITS_CPU", 0)
    assert error(8) < 1.1 * error(1024) < 0.01


def _head(mesh, upstream):
    ops, head = mesh.backend, LMHead(mesh, 4, VOCAB, 0)
    parameters_of(head)[0].fill(lambda piece: random(VOCAB, 4)[piece.index])
    hidden, step = (
        leaf(ops, random(ROWS, 4)),
        Step(objective=NextToken(), count=int((TARGETS >= 0).sum())),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunked_loss, "CHUNK_LOGITS_CPU", 0)
        value = head(hidden, Batch.of([Sample.from_positions(0, TARGETS, TARGETS, TARGETS)], step))
    ops.backward([value], [ops.tensor(upstream)])
    return (
        ops.numpy(value),
        ops.numpy(ops.grad(hidden)),
        shards(parameters_of(head), gradients=True),
    )


@pytest.mark.layouts("tp=1", "tp=2")
def test_the_chunked_head_equals_a_whole_one(ranks, layout):
    value, upstream, (d_hidden, d_weight) = differentiate(
        lambda t, x, w: t.nn.functional.cross_entropy(x @ w.T, t.tensor(TARGETS)),
        random(ROWS, 4),
        random(VOCAB, 4),
    )
    results = ranks.run(layout, _head, upstream)
    for result in results:
        assert_close(result[0], value)
        assert_close(result[1] * ROWS, d_hidden * ROWS)
    assert_close(merge(r[2] for r in results)["layer.weight"] * ROWS, d_weight * ROWS)
