"""A trainer's own model generates between two steps, whatever its layout."""

import functools

import pytest

import polyshard
from polyshard_conformance.checks import assert_close
from tests.helpers import long
from tests.training.test_scaling import layout_of, samples, trainer_of

# On two replicas, the second runs out of tokens first, and has no prompt at all in the last call.
PROMPTS = [[5, 9, 2, 30, 17, 8, 1], [7], [11, 3]]
SEQUENCE = {"tp": 2, "sequence": True}
CASES = [
    {"model": "llama", "zero": 3},
    {"model": "gpt2", "dp": 2, "zero": 3, "tuned": "lora"},
    {"model": "windows", **SEQUENCE, "pp": 2, "schedule": "interleaved"},
    {"model": "llama", "cp": 2, "zero": 3, "pp": 2, "schedule": "zero-bubble"},
    {"model": "deepseek", "dp": 2, "ep": 2, "zero": 3, **SEQUENCE, "tuned": "lora"},
    {"model": "t5", "dp": 2, "zero": 3, "pp": 2, "schedule": "interleaved"},
]
MORE = [
    {"model": "mixtral", "cp": 2, "ep": 2, "zero": 3, **SEQUENCE},
    {"model": "mixtral", "dp": 2, "pp": 2, "zero": 3},
    {"model": "perceiver", "dp": 2, "zero": 3, **SEQUENCE},
    {"model": "one-kv", "cp": 2, "dp": 2, "zero": 2, "recompute": True},
]


def _generated(mesh, case, generates=True):
    """The tokens after each of two steps, and the losses of three."""
    trainer, tokens, losses = trainer_of(mesh, **case), [], []
    generate = functools.partial(polyshard.generate, trainer.model, end_tokens=[], prefill_chunk=3)
    for number in (1, 2, 3):
        losses.append(trainer.take_step(number, samples(case["model"], number)).loss)
        if generates and number == 1:
            tokens += generate(PROMPTS, max_new_tokens=6)
        elif generates and number == 2:
            tokens += generate(PROMPTS[:1], max_new_tokens=6, temperature=1.0, seed=4)
    return tokens, losses


@functools.cache
def alone(model, tuned):
    case, mesh = {"model": model, "tuned": tuned}, polyshard.init("torch", device="cpu")
    return _generated(mesh, case)[0], _generated(mesh, case, generates=False)[1]


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize(
    "case", [*CASES, *map(long, MORE)], ids=lambda case: "-".join(map(str, case.values()))
)
def test_it_gives_the_tokens_of_one_rank_and_changes_no_step(ranks, case):
    tokens, losses = alone(case["model"], case.get("tuned"))
    assert len({token for each in tokens for token in each}) > 3
    for its_tokens, its_losses in ranks.run(layout_of(case), _generated, case):
        assert its_tokens == tokens
        assert_close(its_losses, losses)


def _logits(mesh, case):
    model = trainer_of(mesh, **case).model
    model.eval()
    with mesh.backend.no_grad():
        return mesh.backend.numpy(model(PROMPTS[:1]).logits)


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize("case", [{"zero": 3}, {"zero": 3, "pp": 2, **SEQUENCE}], ids=str)
def test_a_call_gives_the_logits_of_one_rank(ranks, case):
    expected = _logits(polyshard.init("torch", device="cpu"), {"model": "llama"})
    for logits in ranks.run(layout_of(case), _logits, {"model": "llama"} | case):
        assert_close(logits, expected)


def test_a_call_at_zero_3_refuses_its_backward_pass_outside_a_loop():
    model = trainer_of(polyshard.init("torch", device="cpu"), "llama", zero=3).model
    with pytest.raises(ValueError, match=r"make a polyshard\.Trainer"):
        model(PROMPTS[:1], labels=PROMPTS[:1]).loss.backward()
