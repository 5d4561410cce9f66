"""Published models, whose heads and vocabulary two ranks do not divide."""

import functools

import numpy as np
import pytest

import polyshard
from polyshard.core.batch.sample import Sample, shift
from polyshard.training.run import Run
from tests import oracle, tuning
from tests.helpers import long

pytestmark = pytest.mark.slow

DECODERS = ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"]
T5S = ["google-t5/t5-small", "google/flan-t5-small"]
IDS = np.array([[464, 3139, 286, 4881, 318, 6342, 13, 49151], [40, 1101, 257, 3303, 2746, 0, 0, 0]])
MASK = np.array([[1] * 8, [1] * 5 + [0] * 3])


@functools.cache
def expected(name, dtype):
    logits = oracle.call(oracle.load(name, dtype), input_ids=IDS, attention_mask=MASK).logits
    return logits.detach().numpy()[MASK == 1]


def _logits(mesh, name):
    ops = mesh.backend
    with ops.no_grad():
        out = polyshard.load(name, mesh)(input_ids=ops.tensor(IDS), attention_mask=ops.tensor(MASK))
    return ops.numpy(out.logits)[MASK == 1]


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.sampled
def test_logits_equal_transformers(ranks, name):
    exact = expected(name, "float64")
    for logits in ranks.run("tp=2", _logits, name):
        assert np.abs(logits - exact).max() < 1e-5 * np.abs(exact).max()


@functools.cache
def prompts_and_greedy_tokens(name):
    texts = ["Once upon a time, in a small village by the sea,", "def", "The capital of France is"]
    if name in T5S:
        texts = [f"translate English to German: {text}" for text in (texts[0], "No.", texts[2])]
    prompts = [polyshard.load_tokenizer(name).encode(text) for text in texts]
    return prompts, oracle.greedy(oracle.load(name, "float32"), prompts, 8)


def _generate(mesh, name, prompts):
    return polyshard.generate(
        polyshard.load(name, mesh), prompts, max_new_tokens=8, prefill_chunk=7
    )


@pytest.mark.layouts(long("tp=1"), "tp=2", "pp=2")
@pytest.mark.parametrize("name", [*DECODERS, T5S[0], long(T5S[1])])
@pytest.mark.sampled
def test_a_mixed_batch_gets_transformers_greedy_tokens(ranks, layout, name):
    prompts, tokens = prompts_and_greedy_tokens(name)
    assert all(result == tokens for result in ranks.run(layout, _generate, name, prompts))


GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.long
def test_a_published_moe_model_gets_transformers_greedy_tokens(ranks):
    prompts, tokens = prompts_and_greedy_tokens(GRANITE)
    layout = "dp=2,ep=2" if ranks.backend == "paddle" else "tp=1"
    assert all(result == tokens for result in ranks.run(layout, _generate, GRANITE, prompts))


def _lora_losses(mesh, texts):
    config = tuning.config_of(GRANITE, lora={"r": 4}, lr=3e-4, balance_loss=0.01)
    trainer = Run.without_data(config).trainer(mesh)
    samples = [
        Sample.from_positions(i, x, np.arange(len(x)), shift(x))
        for i, x in enumerate(map(np.array, texts))
    ]
    return [trainer.take_step(number, samples).loss for number in (1, 2, 3)]


@pytest.mark.long
def test_a_published_moe_model_takes_lora_steps(mesh):
    texts = prompts_and_greedy_tokens(GRANITE)[0][::2]
    model, total = oracle.load(GRANITE, "float32"), 0
    for ids in texts:
        total += oracle.call(model, input_ids=[ids], labels=[ids]).loss.item() * (len(ids) - 1)
    del model
    losses = _lora_losses(mesh, texts)
    assert losses[0] == pytest.approx(total / sum(len(ids) - 1 for ids in texts), rel=1e-5)
    assert losses[2] < losses[1] < losses[0]
