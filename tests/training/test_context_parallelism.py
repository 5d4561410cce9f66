"""Dividing the tokens changes nothing. The pairwise set has it beside the other axes."""

import numpy as np
import pytest

import polyshard
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import Sample, shift
from polyshard.core.batch.step import Step
from polyshard.core.batch.tokens import Part
from polyshard.core.errors import InputError
from polyshard.core.parallel.layout import Layout
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models.build import build_empty
from polyshard_conformance.checks import assert_close, random
from polyshard_conformance.ranks import degrees
from tests import oracle, tuning
from tests.helpers import long, merge, read_spec, shards, three_ranks
from tests.models import test_families as families
from tests.training import test_seams
from tests.training.test_scaling import SPECS, trainer_of


@pytest.mark.layouts("cp=2", long("cp=3"), long("cp=4"))
@pytest.mark.one_backend
def test_every_family_trains_as_in_transformers(ranks, layout, saved):
    names = [*oracle.FAMILIES, *oracle.MIXTURES, "gpt2-odd", "llama-odd"]
    families.check_training(ranks, layout, {name: saved(name) for name in names})


def _with_dropout(mesh, model, lengths):
    trainer, rng = trainer_of(mesh, model, **mesh.layout.degrees), np.random.default_rng(0)
    samples = []
    for number, documents in enumerate(lengths):
        ids = [rng.integers(4, 32, length) for length in documents]
        rows = ids, [np.arange(len(x)) for x in ids], [shift(x) for x in ids]
        samples.append(Sample.from_positions(number, *map(np.concatenate, rows)))
    loss = trainer.forward_backward(1, samples)
    return {"loss": loss} | trainer.reported, shards(trainer.grads)


@pytest.mark.layouts("cp=2", three_ranks("cp=3"), "cp=4")
@pytest.mark.parametrize(
    "lengths",
    [[[13], [2], [7]], [[3, 1, 9, 2], [1, 1, 14], [5, 6]], [[2], [1]]],
    ids=["ragged", "packed", "fewer-tokens-than-ranks"],
)
@pytest.mark.sampled
def test_dropout_has_the_masks_of_one_process(ranks, layout, lengths):
    for model in ("gpt2", "one-kv", "windows", "deepseek"):
        figures, gradients = _with_dropout(polyshard.init("torch", device="cpu"), model, lengths)
        found, pieces = zip(*ranks.run(layout, _with_dropout, model, lengths), strict=True)
        assert all(each == found[0] for each in found)
        assert_close(found[0], figures)
        assert_close(merge(pieces), merge([gradients]))


@pytest.mark.layouts("cp=2,ep=2", three_ranks("cp=3"), "cp=4,ep=2", long("cp=2,dp=2,ep=4"))
@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
@pytest.mark.sampled
def test_sums_over_a_document_are_completed_over_its_ranks(ranks, layout, saved, name):
    """Those of DPO and of the balancing loss, with pairs that share their prompts."""
    train = {"objective": "dpo", "optimizer": "muon", "balance_loss": 0.1}
    results = ranks.run(layout, tuning.ours, saved(name), {"zero": 2}, None, train)
    tuning.assert_same_run(results, *tuning.theirs(saved(name), train))


IDS, GAPS = families.IDS, np.array([[1] * 9, [0, 1, 1, 1, 0, 0, 1, 1, 1]])
LABELS = np.where(GAPS, IDS, -100)


def _call(mesh, source):
    ops, results = mesh.backend, {}

    def through_logits(model):
        logits = model(IDS, GAPS).logits
        ops.backward([logits], [ops.tensor(random(*logits.shape) / 50)])
        return ops.numpy(logits)

    def through_loss(model):
        (loss := model(IDS, GAPS, labels=LABELS).loss).backward()
        return ops.numpy(loss)

    def pipelined(model):
        inputs = {"input_ids": IDS, "attention_mask": GAPS, "labels": LABELS}
        return polyshard.forward_backward(model, schedule="zero-bubble", **inputs)

    for way in (through_logits, through_loss, pipelined):
        model = polyshard.load(source, mesh)
        results[way.__name__] = way(model), shards(model.declared(), gradients=True)
    return results


@pytest.mark.layouts("cp=2", long("cp=3"), "cp=2,pp=2")
@pytest.mark.one_backend
def test_a_users_loop_sees_whole_tensors(ranks, layout, saved):
    """The padding within a row counts towards this model's windows."""
    expected = _call(polyshard.init("torch", device="cpu"), saved("gemma2"))
    results = ranks.run(layout, _call, saved("gemma2"))
    for way, (value, gradients) in expected.items():
        for rank in results:
            assert_close(rank[way][0], value)
        assert_close(merge(rank[way][1] for rank in results), merge([gradients]))


@pytest.mark.layouts("cp=2", long("cp=3"), "cp=2,dp=2,ep=4")
@pytest.mark.one_backend
def test_generation_gives_transformers_tokens(ranks, layout, saved):
    names = [
        "mixtral",
        "deepseek_v3",
        "gpt_oss",
        *["qwen3", "gemma2", "phi3"] * ("ep" not in layout),
    ]
    sources = {name: saved(name) for name in names}
    for results in ranks.run(layout, families._infer, sources, 4):
        for name, (logits, tokens) in results.items():
            assert_close(logits, families.expected_inference(sources[name])[0])
            assert tokens == families.expected_inference(sources[name])[1]


@pytest.mark.parametrize("name", ["t5", "seq2seq", "perceiver"])
def test_an_encoder_decoder_is_refused(name):
    with pytest.raises(InputError, match=r"cp is 2, .* is an encoder-decoder"):
        build_empty(SPECS[name], shape_mesh(Layout(cp=2)))


def test_a_plugins_model_is_refused_if_it_says_that_it_takes_no_cp():
    class Declining(test_seams.PenalisedSpec):
        takes_cp = False

    with pytest.raises(InputError, match="sets takes_cp to False"):
        build_empty(Declining(), shape_mesh(Layout(cp=2)))


def test_a_rank_without_targets_has_a_token_loss_of_zero(mesh, ops):
    head, ids = polyshard.build(SPECS["llama"], mesh).lm_head, np.arange(4)
    batch = Batch.of(
        [Sample.from_positions(0, ids, ids, np.array([-100, -100, 3, 4]))],
        Step(),
        context=Part(0, 2),
    )
    assert not ops.numpy(head.token_losses(ops.tensor(random(2, 18)), batch)).any()


def test_encoder_states_are_refused(saved):
    model = build_empty(read_spec(saved("gpt2-cross")), shape_mesh(Layout(cp=2)))
    with pytest.raises(InputError, match="cannot divide encoder_hidden_states; leave cp out"):
        model(IDS, encoder_hidden_states=np.zeros([2, 3, 16]))


def test_the_advice_for_ep_counts_cp():
    with pytest.raises(InputError, match=r"dp x cp = 6 replicas; .* such as 4"):
        Layout(**degrees("dp=3,cp=2,ep=4"))
