"""Hidden states, embeddings, masks for each query, log-probabilities and classifiers in a call.

Each equals transformers in its values and gradients, under every layout.
"""

import contextlib
import copy
import functools

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard_conformance.checks import assert_close, leaf, random
from tests import oracle
from tests.helpers import gradients, merge, one_backend, run_on, shards

IDS = np.array([[5, 9, 4, 17, 8, 30, 2], [7, 7, 21, 6, 3, 3, 3]])
MASK = np.array([[1] * 7, [1] * 4 + [0] * 3])
LABELS = np.where(MASK, IDS, -100)
# The first three tokens see each other, and the last of the first row does not see the fifth.
PREFIX = (np.tri(7, dtype=bool) | (np.arange(7) < 3))[None] & MASK[:, None].astype(bool)
PREFIX[0, 6, 4] = False
REPEATED = np.array([[0, 1, 2, 2, 0, 1, 2]] * 2)

LAYOUTS = [
    "tp=1",
    "tp=2",
    "pp=2",
    "dp=2",
    "cp=2",
    one_backend("tp=2,sequence"),
    one_backend("dp=2,zero=2"),
    one_backend("tp=2,pp=2,sequence"),
    one_backend("cp=2,tp=2,sequence"),
    one_backend("cp=4"),
]


def weights_for(shape):
    return random(*shape) * MASK.reshape(MASK.shape + (1,) * (len(shape) - 2))[:, -shape[1] :]


# Each case gives a call's arguments, and picks the tensors that the loss is a weighted sum of.
CASES = {
    "last state": ({"output_hidden_states": True}, lambda out: out.hidden_states[-1:]),
    "early state": ({"output_hidden_states": True}, lambda out: out.hidden_states[1:2]),
    "states and loss": (
        {"output_hidden_states": True, "labels": LABELS},
        lambda out: [out.loss, *out.hidden_states],
    ),
    "embeddings": ({"inputs_embeds": True}, lambda out: [out.logits]),
    "mask for each query": ({"attention_mask": PREFIX}, lambda out: [out.logits]),
    "repeated positions": ({"position_ids": REPEATED}, lambda out: [out.logits]),
    "log_probs": ({}, None),
}


def _ours(mesh, source, cases):
    ops, results = mesh.backend, {}
    rows = slice(mesh.dp.rank, mesh.dp.rank + 1) if mesh.dp.size > 1 else slice(None)
    for case in cases:
        model, (given, pick) = polyshard.load(source, mesh), CASES[case]
        inputs = {"input_ids": IDS, "attention_mask": MASK} | given
        inputs = {k: x[rows] if isinstance(x, np.ndarray) else x for k, x in inputs.items()}
        if "inputs_embeds" in inputs:
            del inputs["input_ids"]
            inputs["inputs_embeds"] = leaf(ops, random(*IDS.shape, model.config.hidden_size)[rows])
        picked = pick(model(**inputs)) if pick else [polyshard.log_probs(model, **inputs)]
        total = 0
        for x in picked:
            if x.ndim:  # replicas' gradients are averaged
                weights = weights_for((2, *x.shape[1:]))[rows] * np.float32(mesh.dp.size / 20)
                x = (x * ops.tensor(weights.astype(np.float32))).sum()
            total = total + x
        total.backward()
        values = [ops.numpy(x) for x in picked]
        if "inputs_embeds" in inputs:
            values.append(ops.numpy(ops.grad(inputs["inputs_embeds"])) / mesh.dp.size)
        results[case] = rows, values, gradients(model)
    return results


@functools.cache
def theirs(source, case):
    import torch

    model, (given, pick) = oracle.load(source), CASES[case]
    inputs = {"input_ids": IDS, "attention_mask": MASK} | given
    if inputs["attention_mask"].ndim == 3:
        inputs["attention_mask"] = np.where(inputs["attention_mask"], 0.0, -1e30)[:, None]
    inputs = {k: torch.tensor(x) if isinstance(x, np.ndarray) else x for k, x in inputs.items()}
    if "inputs_embeds" in inputs:
        del inputs["input_ids"]
        embeds = random(*IDS.shape, model.config.hidden_size)
        inputs["inputs_embeds"] = torch.tensor(embeds, dtype=torch.float64, requires_grad=True)
    out = model(**inputs, use_cache=False)
    if pick:
        picked = pick(out)
    else:
        picked = [
            out.logits[:, :-1].log_softmax(-1).gather(2, torch.tensor(IDS[:, 1:, None]))[..., 0]
        ]
    sum(
        (x * torch.tensor(weights_for(x.shape) / 20)).sum() if x.ndim else x for x in picked
    ).backward()
    values = [x.detach().numpy() * (weights_for(x.shape) != 0 if x.ndim else 1) for x in picked]
    if "inputs_embeds" in inputs:
        values.append(inputs["inputs_embeds"].grad.numpy())
    return values, oracle.gradients(model)


def assert_like_transformers(results, source, cases):
    for case in cases:
        values, grads = theirs(source, case)
        for rows, ours, _ in (each[case] for each in results):
            for x, expected in zip(ours, values, strict=True):
                if case == "mask for each query":  # under which padding is computed too
                    x = x * MASK[rows, :, None]
                assert_close({case: x}, {case: expected[rows] if expected.ndim else expected})
        assert_close(merge(each[case][2] for each in results), grads)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_call_equals_transformers_in_values_and_gradients(ranks, saved, layout):
    source = saved("llama")
    assert_like_transformers(run_on(ranks, layout, _ours, source, list(CASES)), source, CASES)


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["tp=1", "pp=2", "cp=2", "tp=2,sequence"])
@pytest.mark.parametrize("name", ["gpt2", "granite", "gemma2", "deepseek_v3"])
def test_other_families_do_too(ranks, saved, name, layout):
    source = saved(name)
    cases = ["states and loss", "embeddings", "mask for each query", "log_probs"]
    assert_like_transformers(run_on(ranks, layout, _ours, source, cases), source, cases)


def _t5(mesh, source):
    ops, model = mesh.backend, polyshard.load(source, mesh)
    embeds = [leaf(ops, random(*IDS.shape, 16, seed=seed)) for seed in (0, 1)]
    out = model(
        inputs_embeds=embeds[0],
        attention_mask=MASK,
        decoder_inputs_embeds=embeds[1],
        decoder_attention_mask=MASK,
        output_hidden_states=True,
    )
    picked = [out.logits, *out.encoder_hidden_states, *out.decoder_hidden_states]
    sum(
        (x * ops.tensor(weights_for(x.shape).astype(np.float32) / 20)).sum() for x in picked
    ).backward()
    return [ops.numpy(x) for x in (*picked, *map(ops.grad, embeds))], gradients(model)


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize("layout", ["tp=1", "pp=2", "tp=2,sequence"])
def test_an_encoder_decoder_takes_embeddings_and_gives_both_halves_states(ranks, saved, layout):
    import torch

    model, mask = oracle.load(saved("t5")), torch.tensor(MASK)
    embeds = [
        torch.tensor(random(*IDS.shape, 16, seed=i)).double().requires_grad_() for i in (0, 1)
    ]
    out = model(
        inputs_embeds=embeds[0],
        attention_mask=mask,
        decoder_inputs_embeds=embeds[1],
        decoder_attention_mask=mask,
        output_hidden_states=True,
    )
    picked = [out.logits, *out.encoder_hidden_states, *out.decoder_hidden_states]
    sum((x * torch.tensor(weights_for(x.shape) / 20)).sum() for x in picked).backward()
    expected = [x.detach().numpy() * MASK[..., None] for x in (*picked, *(x.grad for x in embeds))]

    results = run_on(ranks, layout, _t5, saved("t5"))
    for values, _ in results:
        assert_close(dict(enumerate(values)), dict(enumerate(expected)))
    ours = merge(grads for _, grads in results)
    assert_close(ours, oracle.gradients(model))


SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "pad_token_id": 3, "initializer_range": 0.3}
PROBLEMS = {
    "classes": (3, np.array([2, 0])),
    "an ignored class": (3, np.array([-100, 1])),
    "regression": (1, np.array([0.5, -100.0])),
    "several labels": (3, np.array([[1.0, 0, 1], [0, 0.5, 0]])),
}


def _classify(mesh):
    results, ops = {}, mesh.backend
    rows = slice(mesh.dp.rank, mesh.dp.rank + 1) if mesh.dp.size > 1 else slice(None)
    for name, (count, labels) in PROBLEMS.items():
        model = polyshard.build(polyshard.LlamaSpec(**SIZES, num_labels=count), mesh)
        out = model(IDS[rows], labels=labels[rows])  # without a mask, so the pad id alone decides
        (out.loss + (out.logits * out.logits).sum() * (mesh.dp.size / 10)).backward()
        alone = ops.numpy(model(IDS[rows], MASK[rows]).logits)
        values = ops.numpy(out.loss), ops.numpy(out.logits), alone
        results[name] = rows, values, gradients(model), shards(model.declared())
    return results


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_classifier_equals_transformers(ranks, layout):
    import torch
    import transformers

    results = run_on(ranks, layout, _classify)
    for name, (count, labels) in PROBLEMS.items():
        config = transformers.LlamaConfig(**SIZES, num_labels=count)
        model = transformers.LlamaForSequenceClassification(config).double()
        weights = merge(each[name][3] for each in results)
        model.load_state_dict({key: torch.tensor(x) for key, x in weights.items()})
        out = oracle.call(model, input_ids=IDS, labels=labels)
        (out.loss + out.logits.square().sum() / 10).backward()
        for rows, (loss, *logits), _, _ in (each[name] for each in results):
            assert_close(loss, out.loss.item())
            assert_close(np.stack(logits), np.stack([out.logits.detach().numpy()[rows]] * 2))
        ours, expected = merge(each[name][2] for each in results), oracle.gradients(model)
        scale = max(1, out.loss.item()) ** 0.5  # of the errors, which gradients are proportional to
        assert_close(*({key: x / scale for key, x in each.items()} for each in (ours, expected)))


def _loss_from_a_hook(mesh, source):
    refusals = []
    for pick in (lambda m: m.layers[:][-1], lambda m: m.layers[:][-1].mlp):
        model, taken = polyshard.load(source, mesh), []
        layer = pick(model.model)
        register = getattr(layer, "register_forward_post_hook", None) or layer.register_forward_hook
        register(lambda module, inputs, output, taken=taken: taken.append(output))
        model(IDS)
        try:
            taken[0].sum().backward()
        except (InputError, OSError, RuntimeError) as error:  # a framework may wrap it
            refusals.append(str(error))
    return refusals


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp=2", "pp=2"])
def test_a_loss_on_what_a_hook_took_is_refused(ranks, saved, layout):
    for refusals in ranks.run(layout, _loss_from_a_hook, saved("llama")):
        assert len(refusals) == 2
        assert all("output_hidden_states=True" in text for text in refusals)


def tiny(mesh, **fields):
    model = polyshard.build(polyshard.LlamaSpec(**SIZES | fields), mesh)
    model.eval()
    return model


def test_a_disabled_adapter_gives_the_base_in_calls_and_in_generation(mesh):
    ops, base, model = mesh.backend, tiny(mesh), polyshard.add_lora(tiny(mesh), r=2)
    for p in model.declared():
        if "lora_B" in p.name:
            ops.assign(p.tensor, random(*p.shape))

    def results(model):
        tokens = polyshard.generate(model, [[5, 9]], max_new_tokens=6)
        return ops.numpy(polyshard.log_probs(model, IDS)).tolist(), tokens

    adapted = results(model)
    with model.disable_adapter():
        assert results(model) == results(base) != adapted
    assert results(model) == adapted
    with pytest.raises(InputError, match="no adapter"), base.disable_adapter():
        pass
    whole = polyshard.add_lora(tiny(mesh), also_train=["lm_head"])
    with pytest.raises(InputError, match=r"trains lm_head\.weight itself"), whole.disable_adapter():
        pass


@pytest.mark.one_backend
def test_a_recomputed_call_keeps_the_adapter_as_it_was_and_no_step_runs_without_it(mesh):
    norms = []
    for inside in (contextlib.nullcontext, None):
        model = polyshard.add_lora(tiny(mesh), r=2)
        trainer = polyshard.Trainer(model, recompute=True)
        loss = model(IDS, labels=IDS).loss
        with (inside or model.disable_adapter)():
            loss.backward()
        norms.append(trainer.step()["grad_norm"])
    assert norms[0] == norms[1] > 0
    with model.disable_adapter(), pytest.raises(InputError, match="adapter is disabled"):
        trainer.step(input_ids=IDS, labels=IDS)


@pytest.mark.one_backend
def test_a_decoder_has_hidden_states_after_its_last_target(mesh, saved):
    model = polyshard.load(saved("t5"), mesh)
    inputs = {"decoder_input_ids": IDS, "output_hidden_states": True}
    with_loss, without = (model(IDS, **inputs, labels=x) for x in (LABELS, None))
    assert "loss" in with_loss
    assert "loss" not in without
    assert_close(*(mesh.backend.numpy(x.decoder_hidden_states[-1]) for x in (with_loss, without)))


def test_the_keywords_of_transformers_loops_are_accepted(mesh):
    ops, model = mesh.backend, tiny(mesh)
    usual = {"use_cache": False, "return_dict": True, "output_attentions": False}
    usual |= {"past_key_values": None, "output_hidden_states": None, "token_type_ids": None}
    logits = ops.numpy(model(IDS).logits)
    assert_close(ops.numpy(model(input_ids=IDS, **usual)["logits"]), logits, 0)
    assert_close(ops.numpy(model(IDS, logits_to_keep=2)[0]), logits[:, -2:], 0)
    mean = ops.numpy(model(IDS, labels=IDS)[0])
    count = ops.tensor(np.array(48))
    assert_close(ops.numpy(model(IDS, labels=IDS, num_items_in_batch=count).loss), mean / 4)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("fields", "inputs", "message"),
    [
        ({}, {"output_attentions": True}, "never holds its weights"),
        ({}, {"past_key_values": ()}, "polyshard.generate"),
        ({}, {"token_type_ids": IDS}, "no token types"),
        ({}, {"atention_mask": MASK}, "attention_mask"),
        ({}, {"inputs_embeds": IDS}, "either input_ids or inputs_embeds"),
        ({}, {"attention_mask": np.where(PREFIX, 0, -1e9)}, "1 at tokens"),
        ({"num_labels": 2}, {"labels": IDS}, "each sequence has 7 label"),
        ({"num_labels": 2}, {"labels": [0]}, "a label for each"),
        ({"num_labels": 2}, {"labels": [0, 2]}, "use 0 to 1"),
        ({"num_labels": 2}, {"labels": [0.0, 1.0]}, "an integer for a class"),
        ({"num_labels": 1}, {"labels": [0.0, np.nan]}, "not finite"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(mesh, fields, inputs, message):
    with pytest.raises(InputError, match=message):
        tiny(mesh, **fields)(IDS, **inputs)


@pytest.mark.one_backend
def test_a_classifier_has_a_row_for_each_packed_document_and_does_not_generate(mesh):
    ops, model = mesh.backend, tiny(mesh, num_labels=2)
    packed = model(IDS[:1], position_ids=[[0, 1, 2, 0, 1, 2, 3]]).logits
    alone = [ops.numpy(model(ids).logits)[0] for ids in (IDS[:1, :3], IDS[:1, 3:])]
    assert_close(ops.numpy(packed), np.stack(alone))
    with pytest.raises(InputError, match="cannot generate"):
        polyshard.generate(model, [[1]])
    with pytest.raises(InputError, match="does not predict the next token"):
        polyshard.log_probs(model, IDS)


@pytest.mark.one_backend
def test_config_has_transformers_names_and_takes_a_pad_id(mesh):
    ops, model = mesh.backend, tiny(mesh, id2label=["no", "yes"], pad_token_id=None)
    config = model.config
    assert (config.model_type, config.num_key_value_heads, config.head_dim) == ("llama", 4, 4)
    assert (config.num_labels, config.id2label) == (2, {0: "no", 1: "yes"})
    assert (
        polyshard.build(polyshard.GPT2Spec(**oracle.MODELS["gpt2"][1]), mesh).config.hidden_size
        == 16
    )
    assert not hasattr(config, "vision_config")

    assert copy.deepcopy(config).hidden_size == 16
    config.use_cache = False
    config.pad_token_id = 3
    assert model.spec.pad_token_id == model.model.embed_tokens.padding_idx == 3
    assert_close(ops.numpy(model(IDS).logits), ops.numpy(model(IDS, MASK).logits))
    with pytest.raises(InputError, match="cannot change"):
        config.rope_theta = 5.0
