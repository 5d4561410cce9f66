"""Encoder-decoders equal their references on every backend and under every layout."""

import functools

import numpy as np
import pytest

import polyshard
from polyshard import Seq2SeqSpec, T5Spec
from polyshard.core.batch.sample import Sample
from polyshard.training.config import TrainConfig
from polyshard.training.trainer import Trainer
from polyshard_conformance.checks import assert_close, leaf, random
from tests import oracle
from tests.helpers import merge, shards
from tests.models import references

LAYOUTS = ("tp=1", "tp=2", "pp=2", "pp=4", "tp=2,pp=2")
SMALL = {"vocab_size": 37, "d_model": 16, "d_kv": 4, "d_ff": 27, "num_heads": 4, "num_layers": 2}
SMALL |= {"dropout_rate": 0.0}
PERCEIVER = {"encoder_type": "perceiver", "hidden_steps": 3}
SPECS = {
    "post-norm": Seq2SeqSpec(**SMALL),
    "pre-norm": Seq2SeqSpec(
        **SMALL,
        num_decoder_layers=3,
        norm_first=True,
        position_embedding_type="learned",
        max_position_embeddings=9,
        activation_function="gelu",
        tie_word_embeddings=False,
    ),
    "perceiver": Seq2SeqSpec(**SMALL, **PERCEIVER, norm_first=True),
    "perceiver-t5": T5Spec(**SMALL, **PERCEIVER),
    "t5-classic": Seq2SeqSpec(**SMALL, encoder_type="t5"),
    "classic-t5": T5Spec(**SMALL, encoder_type="seq2seq"),
    "other-masks": Seq2SeqSpec(**SMALL, encoder_mask_type="causal", decoder_mask_type="padding"),
}

rng = np.random.default_rng(0)
IDS, DECODER_IDS, LABELS = (rng.integers(2, 32, (4, n)) for n in (9, 6, 6))
MASK = np.arange(9) < np.array([[9], [2], [5], [5]])
DECODER_MASK = np.arange(6) < np.array([[3], [6], [1], [4]])
LABELS = np.where(DECODER_MASK, LABELS, -100)
LABELS[1, 2] = -100
HOLES = np.array([[1] * 9, [0, 0, 1, 1, 1, 0, 0, 0, 0], [1, 0, 1, 0, 0, 1, 1, 0, 1], [1] * 9])


def model_of(mesh, source, **options):
    if source not in SPECS:
        return polyshard.load(source, mesh, **options)
    model, weights = (
        polyshard.build(SPECS[source], mesh, **options),
        references.random_weights(SPECS[source]),
    )
    for p in model.declared():
        p.fill(lambda piece: weights[piece.name][piece.index])
    return model


@functools.cache
def expected_t5(source, holes=False):
    model = oracle.load(source)
    loss = oracle.call(
        model, input_ids=IDS, attention_mask=HOLES if holes else MASK, labels=LABELS
    ).loss
    loss.backward()
    return loss.item(), oracle.gradients(model)


def expected(
    name, mask=MASK, decoder_mask=DECODER_MASK, crossed=None, labels=LABELS, ids=DECODER_IDS
):
    import torch

    def square(mask, queries):
        return mask if mask.ndim == 3 else mask[:, None].repeat(queries, 1)

    w = {
        key: torch.tensor(value, dtype=torch.float64, requires_grad=True)
        for key, value in references.random_weights(SPECS[name]).items()
    }
    masks = (
        square(mask, 9),
        square(decoder_mask, 6),
        square(mask if crossed is None else crossed, 6),
    )
    logits = references.logits(SPECS[name], w, IDS, ids, *masks)
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(labels).flatten())
    loss.backward()
    return loss.item(), {key: value.grad.numpy() for key, value in w.items()}


def check(results, expected):
    losses, gradients = zip(*results, strict=True)
    assert_close(losses, [expected[0]] * len(losses))
    assert_close(merge(gradients), expected[1])


def _step(mesh, source, layers=None, schedule="1f1b"):
    """Through the trainer, in micro-batches of different shapes."""
    model, samples = model_of(mesh, source, layers=layers), []
    ids = DECODER_IDS if source in SPECS else model.spec.shift_right(LABELS)
    for i, (kept, real) in enumerate(zip(MASK, DECODER_MASK, strict=True)):
        inputs = Sample.from_positions(i, IDS[i, kept], np.flatnonzero(kept), None)
        samples.append(
            Sample.from_positions(i, ids[i, real], np.flatnonzero(real), LABELS[i, real], inputs)
        )
    trainer = Trainer.of_run(model, TrainConfig(micro_batch_size=3), schedule)
    return trainer.forward_backward(1, samples), shards(trainer.grads)


def _call(mesh, source, inputs, apart=False):
    model = model_of(mesh, source)
    mine = {
        key: value
        if key == "next_token_loss"
        else np.array_split(value, mesh.dp.size)[mesh.dp.rank]
        for key, value in inputs.items()
    }
    if apart:
        states = model.encode(mine.pop("input_ids"), mine["attention_mask"])
        loss = model.decode(states, **mine).loss
    else:
        loss = model(**mine).loss
    loss.backward()
    return mesh.backend.numpy(loss).item(), shards(model.declared(), gradients=True)


@pytest.mark.layouts(*LAYOUTS, "pp=2,dp=2")
@pytest.mark.parametrize("name", ["t5", "t5-odd"])
@pytest.mark.sampled
def test_t5_equals_transformers(ranks, layout, saved, name):
    check(ranks.run(layout, _step, saved(name)), expected_t5(saved(name)))


@pytest.mark.layouts(*LAYOUTS)
@pytest.mark.parametrize("name", SPECS)
@pytest.mark.sampled
def test_other_halves_equal_their_references(ranks, layout, name):
    check(ranks.run(layout, _step, name), expected(name))


@pytest.mark.slow
@pytest.mark.parametrize("layers", [[1, 4], [2, 3], [3, 2], [5, 0], [2, 1, 1, 1], [1, 1, 3, 0]])
@pytest.mark.one_backend
def test_a_stage_may_begin_anywhere(ranks, saved, layers):
    results = ranks.run(f"pp={len(layers)}", _step, saved("t5-odd"), layers, "gpipe")
    check(results, expected_t5(saved("t5-odd")))


@pytest.mark.layouts("tp=1", "tp=2,pp=2", "pp=4", "pp=2,dp=2")
@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.one_backend
def test_a_call_whole_or_by_halves_with_padding_anywhere(ranks, layout, saved, apart):
    inputs = {"input_ids": IDS, "attention_mask": HOLES, "labels": LABELS}
    check(ranks.run(layout, _call, saved("t5"), inputs, apart), expected_t5(saved("t5"), True))


PAIRS = {"input_ids": IDS, "decoder_input_ids": DECODER_IDS}


@pytest.mark.layouts("tp=1", "pp=2")
@pytest.mark.parametrize("name", ["perceiver", "perceiver-t5"])
@pytest.mark.one_backend
def test_the_decoder_sees_all_latents_whatever_the_source_mask(ranks, layout, name):
    inputs = PAIRS | {"attention_mask": HOLES, "labels": LABELS}
    check(ranks.run(layout, _call, name, inputs, True), expected(name, HOLES))


@pytest.mark.layouts("tp=1", "tp=2,pp=2")
@pytest.mark.parametrize("dims", [(3, 3, 3), (2, 2, 2), (2, 3, 3), (3, 2, 2)])
@pytest.mark.one_backend
def test_three_masks_of_either_shape(ranks, layout, dims):
    masks, draw = [], np.random.default_rng(dims)
    for dim, (queries, keys) in zip(dims, [(9, 9), (6, 6), (6, 9)], strict=True):
        masks.append(draw.random([4, queries, keys] if dim == 3 else [4, keys]) < 0.6)
        masks[-1][..., 0] = True
    labels = np.where(masks[1] if dims[1] == 2 else True, LABELS, -100)
    names = "attention_mask", "decoder_attention_mask", "cross_attention_mask"
    inputs = PAIRS | dict(zip(names, masks, strict=True)) | {"labels": labels}
    check(ranks.run(layout, _call, "post-norm", inputs), expected("post-norm", *masks, labels))


def test_a_query_that_may_see_nothing_learns_nothing_of_the_source(mesh, ops):
    crossed = np.ones([4, 6, 9], int)
    crossed[:, 0] = 0
    first, second = (
        ops.numpy(
            model_of(mesh, "pre-norm")(ids, None, DECODER_IDS, cross_attention_mask=crossed).logits
        )
        for ids in (IDS, IDS[::-1].copy())
    )
    assert_close(first[:, 0], second[:, 0])
    assert np.abs(first - second)[:, 1].max() > 0.01


@pytest.mark.layouts("tp=1", "tp=2")
@pytest.mark.parametrize("by", ["mask", "id"])
@pytest.mark.one_backend
def test_the_loss_can_come_from_the_decoders_own_ids(ranks, layout, by):
    labels = np.full([4, 6], -100)
    labels[:, :-1] = np.where(DECODER_MASK, DECODER_IDS, -100)[:, 1:]
    inputs = PAIRS | {"attention_mask": MASK, "next_token_loss": True}
    inputs |= {
        "mask": {"decoder_attention_mask": DECODER_MASK},
        "id": {"decoder_input_ids": DECODER_IDS * DECODER_MASK},
    }[by]
    check(ranks.run(layout, _call, "post-norm", inputs), expected("post-norm", labels=labels))


def _halves(mesh, source):
    encoder, decoder = (model_of(mesh, source, half=half) for half in ("encoder", "decoder"))
    states = encoder(IDS, HOLES)
    logits = decoder(None, HOLES, DECODER_IDS, encoder_outputs=states).logits
    names = [{name.split(".")[0] for name, _ in m.named_parameters()} for m in (encoder, decoder)]
    return *map(mesh.backend.numpy, (states.encoder_last_hidden_state, logits)), names


@pytest.mark.layouts("tp=1", "tp=2,pp=2")
@pytest.mark.one_backend
def test_each_half_loads_alone(ranks, layout, saved):
    inputs = PAIRS | {"attention_mask": HOLES}
    out = oracle.call(oracle.load(saved("t5")), **inputs)
    for states, logits, names in ranks.run(layout, _halves, saved("t5")):
        assert_close(states, out.encoder_last_hidden_state.detach().numpy() * HOLES[..., None])
        assert_close(logits, out.logits.detach().numpy())
        assert names[0] == {"encoder"}
        assert names[1] <= {"decoder", "lm_head"}


def test_files_with_an_encoder_alone_load_as_that_half(saved, tmp_path):
    import transformers

    transformers.T5EncoderModel.from_pretrained(saved("t5")).save_pretrained(tmp_path)
    mesh = polyshard.init(device="cpu")
    states = polyshard.load(tmp_path, mesh, half="encoder").encode(IDS)
    assert states.equal(polyshard.load(saved("t5"), mesh).encode(IDS))


def _new_with_dropout(mesh, name):
    model = polyshard.build(SPECS[name].model_copy(update={"dropout_rate": 0.3}), mesh, seed=2)
    loss = model(IDS, MASK, labels=LABELS).loss
    loss.backward()
    model.eval()
    assert abs(model(IDS, MASK, labels=LABELS).loss.item() - loss.item()) > 1e-3
    return mesh.backend.numpy(loss).item(), shards(model.declared(), gradients=True)


@pytest.mark.layouts("tp=2", "tp=2,pp=2")
@pytest.mark.parametrize("name", ["post-norm", "perceiver-t5"])
@pytest.mark.one_backend
def test_a_new_model_with_dropout_is_the_same_everywhere(ranks, layout, name):
    loss, gradients = _new_with_dropout(polyshard.init(device="cpu"), name)
    check(ranks.run(layout, _new_with_dropout, name), (loss, merge([gradients])))


def _gpt2_over_states(mesh, source):
    model, states = polyshard.load(source, mesh), leaf(mesh.backend, random(4, 9, 16))
    loss = model(
        DECODER_IDS, labels=LABELS, encoder_hidden_states=states, encoder_attention_mask=HOLES
    ).loss
    loss.backward()
    return (loss.item(), shards(model.declared(), gradients=True)), mesh.backend.numpy(states.grad)


@pytest.mark.layouts("tp=1", "tp=2,pp=2")
@pytest.mark.one_backend
def test_gpt2s_cross_attention_equals_transformers(ranks, layout, saved):
    import torch

    model, states = oracle.load(saved("gpt2-cross")), torch.tensor(random(4, 9, 16)).double()
    crossing = functools.partial(model, encoder_hidden_states=states.requires_grad_())
    loss = oracle.call(
        crossing, input_ids=DECODER_IDS, labels=LABELS, encoder_attention_mask=HOLES
    ).loss
    loss.backward()
    results, grads = zip(*ranks.run(layout, _gpt2_over_states, saved("gpt2-cross")), strict=True)
    check(results, (loss.item(), oracle.gradients(model)))
    assert_close(grads, [states.grad.numpy()] * len(grads))


def _without_gradient(mesh, source):
    model = polyshard.load(source, mesh)
    model(DECODER_IDS, labels=LABELS).loss.backward()
    return {p.name for p in model.declared() if mesh.backend.grad(p.tensor) is None}


@pytest.mark.layouts("tp=1", "dp=2")
def test_unused_cross_attention_has_no_gradient_to_decay_by(ranks, layout, saved):
    for names in ranks.run(layout, _without_gradient, saved("gpt2-cross")):
        assert len(names) == 16
        assert all("cross" in name for name in names)
