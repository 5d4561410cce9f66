"""Recurrent layers over documents of several chunks, against a recurrence in fp64."""

import functools
from unittest import mock

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.core.parallel.layout import Layout
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models.build import build_empty
from polyshard_conformance.checks import assert_close
from tests import oracle
from tests.helpers import long, merge, one_backend, read_spec, shards

# Each row packs documents that end before, at and after the edge of a chunk of 64.
LENGTHS = [[64, 1, 63, 2], [65, 65], [128, 2], [130]]
IDS = np.random.default_rng(0).integers(4, 37, (4, 130))
POSITIONS = np.array([np.concatenate([np.arange(n) for n in row]) for row in LENGTHS])
PROMPTS = [IDS[i % 4, i : i + n].tolist() for i, n in enumerate([70, 1, 64, 2, 129, 5, 33])]


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A Qwen3.5 whose heads forget at all rates, from hardly at all to within one token."""
    import torch

    model = oracle.make("qwen3_5_text")
    model.config.max_position_embeddings = 256
    # A head that forgets at once has outputs near 0, whose rounding its norm magnifies by up to
    # eps ** -0.5. At 1e-3, the recurrence below in fp32 is itself 1e-5 from fp64.
    model.config.rms_norm_eps = 0.03
    for layer in model.model.layers[::2]:
        layer.linear_attn.A_log.data = torch.tensor([0.002, 16, 0.05, 1, 0.01, 6]).log()
    model.save_pretrained(folder := tmp_path_factory.mktemp("recurrent"))
    return folder


def _token_by_token(query, key, value, g, beta, **others):
    import torch

    q, k = (x[0] / (x[0].square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    state, outputs = value.new_zeros(*k.shape[1:], value.shape[-1]), []
    for t, v in enumerate(value[0]):
        state = state * g[0, t, :, None, None].exp()
        error = v - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + torch.einsum("hk,hv->hkv", k[t], beta[0, t, :, None] * error)
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state) / q.shape[-1] ** 0.5)
    return torch.stack(outputs)[None], None


def exact_logits(model, ids):
    """transformers' own chunks take differences of running sums in fp32, which lose digits here."""
    import torch
    from transformers.models.qwen3_5 import modeling_qwen3_5

    with mock.patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", _token_by_token):
        return model(torch.tensor(np.array([ids])), use_cache=False).logits[0]


@functools.cache
def each_document_alone(source):
    import torch

    model = oracle.load(source)
    rows = zip(IDS, LENGTHS, strict=True)
    documents = [x for ids, sizes in rows for x in np.split(ids, np.cumsum(sizes)[:-1])]
    logits = [exact_logits(model, ids) for ids in documents]
    targets = torch.tensor(np.concatenate([ids[1:] for ids in documents]))
    loss = torch.nn.functional.cross_entropy(torch.cat([x[:-1] for x in logits]), targets)
    loss.backward()
    return torch.cat(logits).detach().numpy(), loss.item(), oracle.gradients(model)


def _packed(mesh, source):
    ops, model = mesh.backend, polyshard.load(source, mesh)
    with ops.no_grad():
        logits = ops.numpy(model(IDS, position_ids=POSITIONS).logits).reshape(IDS.size, -1)
    loss = polyshard.forward_backward(model, input_ids=IDS, position_ids=POSITIONS, labels=IDS)
    return logits, loss, shards(model.declared(), gradients=True)


def assert_equals_each_document_alone(results, source):
    logits, loss, gradients = each_document_alone(source)
    for rank in results:
        assert_close(rank[0], logits)
        assert_close(rank[1], loss)
    assert_close(merge(rank[2] for rank in results), gradients)


@pytest.mark.layouts(
    "tp=1",
    one_backend("tp=4"),  # two ranks copy a key head
    one_backend("cp=4"),  # two teams, each of which takes a key head and a half
    one_backend("tp=2,cp=2"),
    long("pp=2,cp=2"),
    long("cp=3"),
)
def test_packed_rows_equal_each_document_alone(ranks, layout, source):
    assert_equals_each_document_alone(ranks.run(layout, _packed, source), source)


def test_so_they_do_in_the_plain_form(backend, source):
    mesh = polyshard.init(backend, device="cpu", kernels="plain")
    assert_equals_each_document_alone([_packed(mesh, source)], source)


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_nothing_of_a_document_reaches_its_neighbour(source, kernels):
    """Not even values that are not finite, which a mask of zeros would let through."""
    model = polyshard.load(source, polyshard.init("torch", device="cpu", kernels=kernels))
    embedded = model.model.embed_tokens(IDS[:1]).detach()
    before = model(inputs_embeds=embedded, position_ids=POSITIONS[:1]).logits
    embedded[0, 60:65] = np.nan
    after = model(inputs_embeds=embedded, position_ids=POSITIONS[:1]).logits
    assert after[0, 65:].equal(before[0, 65:])


def _generate(mesh, source):
    """With few rows in the batch, a finished sample's state makes room for another's."""
    model, options = polyshard.load(source, mesh), {"max_new_tokens": 6, "batch_size": 3}
    greedy = polyshard.generate(model, PROMPTS, prefill_chunk=48, **options)
    drawn = polyshard.sample(model, PROMPTS[:4], n=3, logprobs=True, temperature=1.0, **options)
    return greedy, [(x.row, x.ids, x.logprobs) for x in drawn]


@functools.cache
def log_probs_after(source, prompt, ids):
    logits = exact_logits(oracle.load(source), [*prompt, *ids])[len(prompt) - 1 : -1]
    return logits.log_softmax(1).detach().numpy()


@pytest.mark.layouts("tp=1", one_backend("tp=2,pp=2"), one_backend("cp=2"), long("tp=4"))
def test_samples_go_on_from_forks_of_their_prompts_state(ranks, layout, source):
    greedy, drawn = ranks.run(layout, _generate, source)[0]
    for prompt, ids in zip(PROMPTS, greedy, strict=True):
        assert ids == log_probs_after(source, tuple(prompt), tuple(ids)).argmax(1).tolist()
    assert len({tuple(ids) for _, ids, _ in drawn}) > 8
    for row, ids, logprobs in drawn:
        expected = log_probs_after(source, tuple(PROMPTS[row]), tuple(ids))
        assert_close(np.array(logprobs), expected[np.arange(len(ids)), ids])


def test_a_model_without_attention_generates(mesh):
    fields = oracle.FAMILIES["qwen3_5_text"][1] | {"full_attention_interval": 9}
    model = polyshard.build(polyshard.Qwen3_5TextSpec(**fields, initializer_range=0.3), mesh)
    (ids,) = polyshard.generate(model, [PROMPTS[5]], max_new_tokens=7)
    logits = mesh.backend.numpy(model(np.array([PROMPTS[5] + ids])).logits)
    assert ids == logits[0, 4:-1].argmax(1).tolist()


def test_padding_on_the_left_is_as_in_transformers(mesh, ops, saved):
    ids, mask = IDS[:2, :9], np.array([[1] * 9, [0] * 4 + [1] * 5])
    reference = oracle.load(saved("qwen3_5_text"), "float32")
    expected = oracle.call(reference, input_ids=ids, attention_mask=mask).logits.detach()
    logits = ops.numpy(polyshard.load(saved("qwen3_5_text"), mesh)(ids, mask).logits)
    assert_close(logits[mask > 0], expected[mask > 0])


def test_padding_between_tokens_changes_no_state(saved):
    model = polyshard.load(saved("nemotron_h"), polyshard.init("torch", device="cpu"))
    ids, mask = IDS[:1, :9], np.array([[0, 1, 1, 0, 0, 1, 1, 1, 0]])
    reference = oracle.load(saved("nemotron_h"))  # which has no RoPE
    expected = oracle.call(reference, input_ids=ids[mask > 0][None]).logits[0].detach()
    assert_close(model(ids, mask).logits.detach().numpy()[mask > 0], expected)


def _with_a_square_mask(mesh, source):
    with pytest.raises(InputError, match="cannot follow a mask of queries and keys"):
        polyshard.load(source, mesh)(IDS[:1, :3], np.array([[[1, 0, 0], [0, 1, 0], [1, 1, 1]]]))


@pytest.mark.layouts(one_backend("pp=2"))
def test_a_stage_without_a_recurrent_layer_refuses_a_square_mask_too(ranks, layout, saved):
    ranks.run(layout, _with_a_square_mask, saved("nemotron_h"))


def test_what_a_recurrence_cannot_do_is_refused(source, saved):
    model = polyshard.load(source, polyshard.init("torch", device="cpu"))
    with pytest.raises(InputError, match=r"linear_attn\.recur.* is recurrent"):
        polyshard.traceable(model)
    with pytest.raises(InputError, match="more than the 3 key heads of a recurrent layer"):
        build_empty(read_spec(saved("qwen3_next")), shape_mesh(Layout(tp=4)))


def test_a_new_models_heads_forget_at_rates_up_to_16():
    fields = oracle.FAMILIES["qwen3_5_text"][1] | {"linear_num_value_heads": 300}
    model = polyshard.build(polyshard.Qwen3_5TextSpec(**fields), polyshard.init("torch"))
    layer = model.model.layers[0].linear_attn
    rates = layer.A_log.detach().exp().numpy()
    assert np.histogram(rates, 4, (0.01, 16))[0] == pytest.approx([75] * 4, abs=25)
    assert layer.dt_bias.eq(1).all()


def test_like_layers_are_declared_alike_so_that_the_planner_runs_one():
    spec = polyshard.NemotronHSpec.parse({"hybrid_override_pattern": "MM"}, "model")
    layers = (getattr(build_empty(spec, shape_mesh()).model.layers, i) for i in "01")
    assert next(layers).mixer.shardings == next(layers).mixer.shardings
