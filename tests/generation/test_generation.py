import copy
import functools

import numpy as np
import pytest

import polyshard
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.cache import Cache
from polyshard.core.batch.sample import Sample
from polyshard.core.batch.step import Step
from polyshard_conformance.checks import assert_close
from tests import oracle
from tests.helpers import long, one_backend

PROMPTS = [[5, 9, 2, 30, 17, 4, 11], [8], [21, 6, 6], [14, 2, 7]]
LAYOUTS = ("tp=1", "tp=2", "pp=2", "dp=2", "tp=2,pp=2", "tp=4", "pp=2,dp=2")


def _generate(mesh, source, prompts, options):
    return polyshard.generate(polyshard.load(source, mesh), prompts, **options)


@functools.cache
def greedy(source):
    return oracle.greedy(oracle.load(source), PROMPTS, 9)


@pytest.mark.layouts(*LAYOUTS[:5], *map(long, LAYOUTS[5:]))
@pytest.mark.parametrize(
    ("name", "chunk"), [("gpt2-odd", 512), ("llama-odd", 3), ("llama-one-kv", 2), ("t5-odd", 2)]
)
@pytest.mark.sampled
def test_each_prompt_gets_transformers_greedy_tokens(ranks, layout, saved, name, chunk):
    options = {"max_new_tokens": 9, "prefill_chunk": chunk}
    for result in ranks.run(layout, _generate, saved(name), PROMPTS, options):
        assert result == greedy(saved(name))


SAMPLED = {"max_new_tokens": 9, "temperature": 1.0, "top_p": 0.95, "end_tokens": [1, 2, 3]}


def _generate_with_other_seeds(mesh, source):
    """Only the rank that picks has the seed 7."""
    picks = mesh.tp.rank == 0 and mesh.pp.rank == mesh.pp.size - 1
    np.random.seed(mesh.rank)
    return _generate(mesh, source, PROMPTS, SAMPLED | {"seed": 7 if picks else mesh.rank})


@pytest.mark.layouts(*LAYOUTS[:2], *map(one_backend, LAYOUTS[2:]))
def test_sampling_picks_and_stops_alike_everywhere(ranks, layout, saved):
    model = polyshard.load(saved("llama"), polyshard.init("torch", device="cpu"))
    alone = [polyshard.generate(model, [prompt], **SAMPLED, seed=7)[0] for prompt in PROMPTS]
    assert len({len(ids) for ids in alone}) > 1
    assert all(len(ids) == 9 or ids[-1] in (1, 2, 3) for ids in alone)
    assert not any(token in (1, 2, 3) for ids in alone for token in ids[:-1])
    assert all(r == alone for r in ranks.run(layout, _generate_with_other_seeds, saved("llama")))


def test_seeds_and_repeats_of_a_prompt_differ(mesh, saved):
    options = {"max_new_tokens": 9, "temperature": 1.0, "end_tokens": []}
    runs = [_generate(mesh, saved("llama"), [[4]] * 2, options | {"seed": seed}) for seed in (0, 1)]
    assert len({tuple(ids) for run in runs for ids in run}) == 4


def _from_zero_logits(mesh):
    fields = {"hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1}
    spec = polyshard.LlamaSpec(
        **fields, vocab_size=11, num_attention_heads=4, initializer_range=0.0
    )
    return polyshard.generate(polyshard.build(spec, mesh), [[0]] * 30, max_new_tokens=4, top_k=99)


@pytest.mark.layouts("tp=4")
def test_only_ids_of_the_vocabulary_are_sampled(ranks, layout):
    assert np.unique(ranks.run(layout, _from_zero_logits)).tolist() == list(range(11))


@pytest.mark.layouts("dp=2")
def test_a_replica_may_have_no_prompt(ranks, layout, saved):
    results = ranks.run(layout, _generate, saved("gpt2-odd"), PROMPTS[:1], {"max_new_tokens": 9})
    assert results == [greedy(saved("gpt2-odd"))[:1]] * 2


def _cached_logits(mesh, source):
    """Two slots that fill at different rates. All else in the cache is NaN."""
    ops, model, cache = mesh.backend, polyshard.load(source, mesh), Cache(mesh.backend)
    ids, logits = np.array(PROMPTS[0]), []
    for spans in ([(0, 3), (0, 1)], [(3, 6), (1, 5)], [(6, 7), (5, 6)]):
        samples = [
            Sample.from_positions(i, ids[a:b], np.arange(a, b), None)
            for i, (a, b) in enumerate(spans)
        ]
        batch = Batch.of(samples, Step(), cache=cache.prefill([2, 0], [b - a for a, b in spans]))
        with ops.no_grad():
            logits.append(ops.numpy(model.run(batch)))
        used = np.concatenate([cache.table(None).rows(slot) for slot in (0, 2)])
        for held in cache.tensors:
            unused = np.setdiff1d(np.arange(held.shape[0]), used)
            nans = np.full([len(unused), *held.shape[1:]], np.nan, np.float32)
            ops.put_rows(held, ops.tensor(unused), ops.tensor(nans))
    return np.concatenate(logits), {tuple(x.shape[1:]) for x in cache.tensors}


@pytest.mark.layouts("tp=1", "tp=2")
def test_the_cache_is_sharded_and_gives_the_uncached_logits(ranks, layout, saved):
    whole = oracle.call(oracle.load(saved("llama")), input_ids=PROMPTS[:1]).logits[0]
    results = ranks.run(layout, _cached_logits, saved("llama"))
    for logits, shapes in results:
        assert_close(logits, whole.detach().numpy()[[2, 0, 5, 4, 6, 5]])
        assert shapes == {(2 // len(results), 4)}


def test_a_step_is_one_tokens_work_and_is_streamed_at_once(mesh, ops, backend, saved):
    model, events = polyshard.load(saved("gpt2-dropout"), mesh), []
    layer = model.transformer.h[1]
    register = (
        layer.register_forward_post_hook if backend == "paddle" else layer.register_forward_hook
    )
    register(lambda module, inputs, output: events.append(output.shape[0]))
    model.train()  # and still no dropout
    prompts = ops.tensor(np.array(PROMPTS[:1]))
    options = {"max_new_tokens": 3, "prefill_chunk": 4, "end_tokens": []}
    (ids,) = polyshard.generate(
        model, prompts, **options, on_token=lambda *pair: events.append(pair)
    )
    assert events == [4, 3, (0, ids[0]), 1, (0, ids[1]), 1, (0, ids[2])]
    assert [ids] == _generate(mesh, saved("gpt2"), prompts, options)


def test_by_default_it_stops_when_the_context_is_full(mesh, saved):
    assert len(_generate(mesh, saved("gpt2"), [[2] * 14], {"end_tokens": []})[0]) == 3


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "no prompts"),
        ([[1], []], {}, "prompt 2 is empty"),
        ([1, 2], {}, "a list of lists of token ids"),
        ("text", {}, "a list of lists of token ids"),
        ([[32]], {}, "token id 32 is outside"),
        ([[1] * 17], {}, "prompt 1 is 17, beyond the model's 16 positions"),
        ([[1] * 10], {"max_new_tokens": 8}, "use 7 or fewer"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens is 0"),
        ([[1]], {"temperature": -1.0}, "temperature is -1.0"),
        ([[1]], {"top_p": 1.5}, "top_p is 1.5"),
        ([[1]], {"end_tokens": [32]}, "end token 32 is outside"),
    ],
)
def test_mistakes_are_named(saved, prompts, options, message):
    with pytest.raises(ValueError, match=message):
        _generate(polyshard.init(device="cpu"), saved("gpt2"), prompts, options)


def _not_finite(mesh, source):
    model = polyshard.load(source, mesh)
    model.declared()[0].fill(lambda piece: np.array(np.nan))
    with pytest.raises(RuntimeError) as caught:
        polyshard.generate(model, PROMPTS)
    return str(caught.value)


@pytest.mark.layouts("tp=1", "pp=2")
def test_logits_that_are_not_finite_stop_every_rank(ranks, layout, saved):
    assert all("not finite" in error for error in ranks.run(layout, _not_finite, saved("llama")))


def test_a_layer_that_on_token_puts_in_has_no_cache_and_is_refused(mesh, saved):
    model = polyshard.load(saved("llama"), mesh)
    tokens, spare = [], copy.deepcopy(model.model.layers[0])

    def on_token(_, token):
        tokens.append(token)
        if len(tokens) == 6:
            setattr(model.model.layers, "0", spare)

    with pytest.raises(ValueError, match="was put into the model during a generation"):
        polyshard.generate(model, [[1, 2]], max_new_tokens=9, end_tokens=[], on_token=on_token)
    assert len(tokens) == 6
