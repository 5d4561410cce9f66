"""Training gives transformers' numbers on every backend and under every layout."""

import functools

import numpy as np
import pytest

import polyshard
from polyshard.core.batch.sample import Sample, shift
from polyshard.core.parallel import buckets
from polyshard.training.config import TrainConfig
from polyshard.training.trainer import Trainer
from polyshard_conformance.checks import assert_close
from tests import oracle
from tests.helpers import long, merge, read_spec, shards

LAYOUTS = ("tp=1", "tp=2", "pp=2", "dp=2", "tp=2,pp=2", "tp=4", "pp=2,dp=2", long("tp=2,dp=2"))

# Adam divides by |gradient| + eps, so rounding in a gradient that should be 0 (as that of GPT-2's
# key bias should) moves a weight by lr / eps times as much. This eps keeps that below 1e-5.
CONFIG = TrainConfig(lr=3e-3, lr_schedule="constant", eps=1e-5, micro_batch_size=2)


def rows(lengths, seed=0):
    """Token ids, and labels of which a quarter are ignored."""
    rng = np.random.default_rng(seed)
    ids = [rng.integers(0, 32, length) for length in lengths]
    return [(row, np.where(rng.random(len(row)) < 0.25, -100, row)) for row in ids]


# Shapes change within a step and between steps; the last has fewer micro-batches than stages.
STEPS = [rows([8, 8, 9, 5, 5, 8, 3]), rows([5, 9, 8, 8], seed=1), rows([9, 2], seed=2)]


def samples(step):
    return [
        Sample.from_positions(i, ids, np.arange(len(ids)), shift(labels))
        for i, (ids, labels) in enumerate(step)
    ]


def _train(mesh, source, steps, config, schedule="1f1b", layers=None, seed=None):
    if seed is None:
        model = polyshard.load(source, mesh, layers=layers)
        model.train()
    else:
        model = polyshard.build(read_spec(source), mesh, seed)
    trainer = Trainer.of_run(model, config, schedule)
    losses = [trainer.forward_backward(1, samples(steps[0]))]
    first = shards(trainer.grads)
    norms = [trainer.update(1, losses[0])]
    for number, step in enumerate(steps[1:], 2):
        metrics = trainer.take_step(number, samples(step))
        losses.append(metrics.loss)
        norms.append(metrics.grad_norm)
    return losses, norms, first, shards(model.declared())


def combine(results):
    losses, norms, first, weights = zip(*results, strict=True)
    assert all(each == losses[0] for each in losses)
    assert all(each == norms[0] for each in norms)
    return {
        "losses": losses[0],
        "norms": norms[0],
        "gradients": merge(first),
        "weights": merge(weights),
    }


def assert_same_run(results, expected):
    for key, value in combine(results).items():
        assert_close(value, expected[key])


@functools.cache
def expected_run(source):
    return oracle.train(source, STEPS, CONFIG)


@pytest.mark.layouts(*LAYOUTS)
@pytest.mark.parametrize("name", ["gpt2", "llama-odd", "gpt2-odd", "llama-one-kv", long("llama")])
@pytest.mark.sampled
def test_three_steps_equal_transformers(ranks, layout, saved, name):
    assert_same_run(
        ranks.run(layout, _train, saved(name), STEPS, CONFIG), expected_run(saved(name))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedule", "layers"), [("gpipe", None), ("1f1b", [3, 0]), ("1f1b", [1, 2])]
)
@pytest.mark.one_backend
def test_schedule_and_placement_change_nothing(ranks, saved, schedule, layers):
    source = saved("llama-odd")
    results = ranks.run("pp=2", _train, source, STEPS, CONFIG, schedule, layers)
    assert_same_run(results, expected_run(source))


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
@pytest.mark.one_backend
def test_four_stages_tie_their_ends(ranks, saved, schedule):
    source = saved("gpt2-deep")
    assert_same_run(
        ranks.run("pp=4", _train, source, STEPS, CONFIG, schedule), expected_run(source)
    )


@pytest.mark.layouts("tp=1", "tp=2,pp=2")
@pytest.mark.one_backend
def test_hard_clipping_and_label_smoothing(ranks, layout, saved):
    config = CONFIG.model_copy(update={"clip_norm": 0.01, "label_smoothing": 0.1})
    expected = oracle.train(saved("gpt2"), STEPS, config)
    assert_same_run(ranks.run(layout, _train, saved("gpt2"), STEPS, config), expected)


def with_targets(*counts):
    ids = np.arange(8) + 3
    return [
        (ids + i, np.where(np.arange(8) <= count, ids + i, -100)) for i, count in enumerate(counts)
    ]


@pytest.mark.layouts("tp=1", "dp=2", "pp=2")
@pytest.mark.parametrize("counts", [(1, 7), (0, 7), (7, 0)])
@pytest.mark.sampled
def test_the_loss_is_divided_once_by_all_targets(ranks, layout, saved, counts):
    config, steps = CONFIG.model_copy(update={"micro_batch_size": 1}), [with_targets(*counts)]
    expected = oracle.train(saved("llama"), steps, config)
    assert_same_run(ranks.run(layout, _train, saved("llama"), steps, config), expected)


@pytest.mark.layouts("tp=1", "dp=2")
def test_a_step_without_targets_moves_nothing(ranks, layout, saved):
    """Not by decay, not by momentum, and not by advancing Adam's count."""
    steps = [STEPS[0], with_targets(0, 0), STEPS[1]]
    result = combine(ranks.run(layout, _train, saved("llama"), steps, CONFIG))
    assert (result["losses"][1], result["norms"][1]) == (0, 0)
    assert_close(result["weights"], oracle.train(saved("llama"), STEPS[:2], CONFIG)["weights"])


def _train_in_small_buckets(mesh, source):
    before, buckets.SIZE = buckets.SIZE, 500  # some tensors share one, some exceed one
    try:
        return _train(mesh, source, STEPS, CONFIG)
    finally:
        buckets.SIZE = before


@pytest.mark.layouts("dp=2", "pp=2,dp=2")
@pytest.mark.one_backend
def test_bucket_boundaries_change_nothing(ranks, layout, saved):
    results = ranks.run(layout, _train_in_small_buckets, saved("gpt2"))
    assert_same_run(results, expected_run(saved("gpt2")))


@functools.cache
def run_with_dropout(source):
    config = CONFIG.model_copy(update={"micro_batch_size": 7})
    return combine([_train(polyshard.init("torch", device="cpu"), source, STEPS, config, seed=5)])


@pytest.mark.layouts(*LAYOUTS)
@pytest.mark.parametrize("name", ["gpt2-dropout", "llama-dropout"])
@pytest.mark.sampled
def test_a_new_model_with_dropout_is_the_same_everywhere(ranks, layout, saved, name):
    results = ranks.run(layout, _train, saved(name), STEPS, CONFIG, "1f1b", None, 5)
    assert_same_run(results, run_with_dropout(saved(name)))


@pytest.mark.layouts("tp=1", "tp=2,pp=2")
@pytest.mark.parametrize("dropout", ["portable", "native"])
@pytest.mark.parametrize("name", ["gpt2", long("llama")])
@pytest.mark.sampled
def test_dropout_acts_repeats_and_keeps_copies_equal(ranks, layout, saved, name, dropout):
    config, source = CONFIG.model_copy(update={"dropout": dropout}), saved(f"{name}-dropout")
    first, again = (combine(ranks.run(layout, _train, source, STEPS, config)) for _ in range(2))
    assert first["losses"] == again["losses"]
    assert abs(first["losses"][0] - expected_run(saved(name))["losses"][0]) > 1e-3
    if (dropout, name) == ("native", "gpt2"):
        portable = combine(ranks.run(layout, _train, source, STEPS, CONFIG))
        assert first["losses"] != portable["losses"]
