"""Generation with cross-attention, T5's details, and mistakes in calling an encoder-decoder."""

import numpy as np
import pytest

import polyshard
from polyshard import T5Spec
from polyshard.core.parallel.sharding import Split
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models.encoder_decoder.relative_bias import RelativeBias
from polyshard_conformance.checks import random
from tests.helpers import merge, shards
from tests.models.test_encoder_decoder import DECODER_IDS, IDS, LABELS, MASK, model_of

SOURCES = [[5, 9, 2, 30, 17, 4, 11], [8], [21, 6, 6], [14, 2, 7]]


def uncached(ops, logits_after, opening, ends):
    ids = list(opening)
    while len(ids) < len(opening) + 6 and not set(ids[len(opening) :]) & set(ends):
        ids.append(int(ops.numpy(logits_after(np.array([ids])).logits)[0, -1].argmax()))
    return ids[len(opening) :]


@pytest.mark.parametrize("name", ["pre-norm", "perceiver-t5"])
def test_cached_generation_projects_the_source_once(mesh, ops, backend, name):
    model, calls = model_of(mesh, name), []
    if name == "perceiver-t5":  # or its tied head would only repeat the start token
        ops.assign(model.decoder.final_layer_norm.weight, np.full(16, -1, np.float32))

    def alone(ends):
        return [uncached(ops, lambda ids, s=s: model([s], None, ids), [0], ends) for s in SOURCES]

    ends = [alone([])[1][2]]
    expected = alone(ends)
    assert len({len(ids) for ids in expected}) > 1
    layers = model.decoder.layers if name == "pre-norm" else model.decoder.block
    kv = (
        layers[1].cross_attn.sublayer.kv
        if name == "pre-norm"
        else layers[1].layer[1].EncDecAttention.kv
    )
    for module in (kv, model.encoder.layers[0]):
        hook = (
            module.register_forward_post_hook
            if backend == "paddle"
            else module.register_forward_hook
        )
        hook(lambda *_: calls.append(1))
    assert polyshard.generate(model, SOURCES, max_new_tokens=6, end_tokens=ends) == expected
    assert len(calls) == 2


def test_gpt2_generates_over_given_states_as_prompts_end_in_turn(mesh, ops, saved):
    model = polyshard.load(saved("gpt2-cross"), mesh)
    states = [ops.tensor(random(n, 16)) for n in (3, 1, 5, 2)]
    expected = [
        uncached(
            ops, lambda ids, x=x: model(ids, encoder_hidden_states=x.reshape([1, -1, 16])), p, []
        )
        for p, x in zip(SOURCES, states, strict=True)
    ]
    options = {"max_new_tokens": 6, "end_tokens": [], "prefill_chunk": 2}
    assert polyshard.generate(model, SOURCES, encoder_hidden_states=states, **options) == expected


@pytest.mark.parametrize("two_sided", [False, True])
@pytest.mark.parametrize(("count", "farthest"), [(32, 128), (64, 256), (8, 7), (20, 1000)])
def test_every_distance_has_transformers_bucket(count, farthest, two_sided):
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    offsets = np.arange(-1200, 1200)
    theirs = T5Attention._relative_position_bucket(
        torch.tensor(offsets), two_sided, count, farthest
    )
    table = RelativeBias(shape_mesh(), Split.even(1, 1), count, farthest, two_sided, 0)
    assert table.buckets(offsets).tolist() == theirs.tolist()


def test_a_new_t5_is_spread_as_transformers_spreads_it():
    import transformers

    fields = {"vocab_size": 99, "d_model": 64, "d_kv": 8, "d_ff": 256, "num_heads": 32}
    fields |= {"num_layers": 1, "initializer_factor": 0.5}
    ours = merge(
        [shards(polyshard.build(T5Spec(**fields), polyshard.init(device="cpu")).declared())]
    )
    transformers.set_seed(0)
    for name, p in transformers.T5Model(transformers.T5Config(**fields)).named_parameters():
        assert (ours[name] ** 2).mean() == pytest.approx(p.square().mean().item(), rel=0.2), name


STATES = np.zeros([4, 9, 16], np.float32)
PAIR = {"input_ids": IDS, "labels": LABELS}


@pytest.mark.parametrize(
    ("name", "half", "inputs", "message"),
    [
        ("pre-norm", None, {"input_ids": IDS}, "give decoder_input_ids or labels"),
        ("pre-norm", None, {"labels": LABELS}, "give input_ids or encoder_outputs"),
        ("pre-norm", None, PAIR | {"input_ids": IDS[:2]}, "give the decoder's 4"),
        ("pre-norm", None, PAIR | {"input_ids": np.tile(IDS, 2)}, "beyond the model's 9 positions"),
        ("pre-norm", None, PAIR | {"labels": LABELS * 0 + 37}, "label 37 is outside"),
        ("pre-norm", None, PAIR | {"decoder_input_ids": IDS}, r"labels has shape \(4, 6\)"),
        ("pre-norm", None, PAIR | {"next_token_loss": True}, "give one"),
        ("pre-norm", None, PAIR | {"encoder_only": True}, "drop the rest"),
        (
            "pre-norm",
            None,
            PAIR | {"cross_attention_mask": DECODER_IDS},
            r"\(4, 9\) or \(4, 6, 9\)",
        ),
        (
            "pre-norm",
            None,
            PAIR | {"attention_mask": MASK * [[1], [0], [1], [1]]},
            "row 1 has only",
        ),
        ("pre-norm", None, PAIR | {"encoder_outputs": STATES[..., :8]}, r"give \[4, length, 16\]"),
        ("pre-norm", "encoder", PAIR, "has no decoder; call its encode"),
        ("pre-norm", "decoder", PAIR, "has no encoder; call its decode"),
        ("pre-norm", "both", PAIR, "choose from decoder, encoder"),
        ("perceiver", None, PAIR | {"cross_attention_mask": MASK}, "sees all latents"),
        ("perceiver", None, PAIR | {"encoder_outputs": STATES}, "give all 3 latents"),
    ],
)
def test_mistakes_are_named(name, half, inputs, message):
    with pytest.raises(ValueError, match=message):
        model_of(polyshard.init(device="cpu"), name, half=half)(**inputs)


def test_what_cannot_generate_says_so(saved):
    mesh = polyshard.init(device="cpu")
    with pytest.raises(ValueError, match="sees ahead"):
        polyshard.generate(model_of(mesh, "other-masks"), SOURCES)
    with pytest.raises(ValueError, match="has no encoder"):
        polyshard.generate(model_of(mesh, "post-norm", half="decoder"), SOURCES)
    with pytest.raises(ValueError, match="with add_cross_attention"):
        polyshard.generate(model_of(mesh, saved("gpt2")), SOURCES, encoder_hidden_states=STATES)
