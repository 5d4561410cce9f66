"""The rows of `table.py` that generate, on the CPU, with SmolLM2-135M or a random Qwen3.5.

A peer runs in several set-ups, and a row reports the fastest. Texts part at the first near tie or
random draw, so each side's tokens are checked against transformers' logits in fp32.
"""

import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import torch
import transformers
from side import Side, take_turns
from work import Work, qwen3_5

MODEL = "HuggingFaceTB/SmolLM2-135M"
CONTENDER = 1.5  # a set-up that takes this many times another's time to warm up samples no further
NEAR_TIE = 1.0  # between logits, of which bf16 keeps steps of 0.125


@dataclass(frozen=True)
class Row:
    """One comparison: a work, the peer's set-ups by name, and the options of our side."""

    work: Work
    setups: dict  # each is a function, such as "torch_peers.generate", and its options
    ours: dict = field(default_factory=dict)
    rounds: int = 3


def decoding(batch, precision="bf16"):
    return Work(MODEL, (16,) * batch, new_tokens=65, folder=MODEL, precision=precision)


SHORT = Work(MODEL, (208, 185, 219, 192), new_tokens=24, samples=16, folder=MODEL, precision="bf16")
VARIED = replace(SHORT, new_tokens=256, end_tokens=tuple(range(50, 49152, 64)))
TRANSFORMERS = {
    "generate, 16 at once": ("torch_peers.sample", {"prompts_at_once": 1}),
    "continuous, 16 at once": ("torch_peers.continuous_batching", {"at_once": 16}),
}
# With answers that vary, a larger batch only waits longer for its last one.
ALL_AT_ONCE = {"generate, 64 at once": ("torch_peers.sample", {"prompts_at_once": 4})}
LLAMA_CPP = {
    f"{weights}{', flash' if flash else ''}": (
        "llama_cpp_peer.generate",
        {"weights": weights, "flash": flash},
    )
    for weights in ("bf16", "f16")
    for flash in (True, False)
}
# Its weights are large enough that a wrong token is far from the best one.
QWEN3_5 = {"model": qwen3_5(512) | {"vocab_size": 49152, "initializer_range": 0.04}}
GENERATE = {"generate": ("torch_peers.generate", {})}
OUR_TORCH, PADDLE = {"torch": ("ours.generate", {})}, {"backend": "paddle"}
ROWS = {
    "samples": Row(SHORT, TRANSFORMERS | ALL_AT_ONCE),
    "samples-varied": Row(VARIED, TRANSFORMERS, rounds=2),
    "samples-paddle": Row(replace(SHORT, precision="fp32"), OUR_TORCH, PADDLE),
    "decoding-paddle": Row(decoding(1, "fp32"), OUR_TORCH, PADDLE, rounds=7),
    "qwen3_5-decoding-1": Row(replace(decoding(1), **QWEN3_5), GENERATE),
    "qwen3_5-decoding-8": Row(replace(decoding(8), **QWEN3_5), GENERATE),
    "decoding-1": Row(decoding(1), LLAMA_CPP, rounds=7),
    "decoding-8": Row(decoding(8), LLAMA_CPP, rounds=5),
    "decoding-32": Row(decoding(32), LLAMA_CPP),
}


@cache
def reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def read_rate():
    """Return the most bytes a second that any of a few routines reads from memory."""
    values, best = torch.ones(2**27), 0
    for routine in [torch.sum, torch.max, lambda x: x @ x] * 8:
        start = time.perf_counter()
        routine(values)
        best = max(best, values.nbytes / (time.perf_counter() - start))
    return best


@torch.no_grad()
def check(name, work, number, answers):
    """Check that all answers end where they should, and that some are the model's own."""
    model = reference(work.folder)
    prompts, limit = work.request(number, model.config.vocab_size)
    each = work.samples or 1
    assert len(answers) == len(prompts) * each, f"{name} gave {len(answers)} answers"
    for ids in answers:
        ends = [*np.flatnonzero(np.isin(ids, work.end_tokens)) + 1, limit]
        assert len(ids) == min(ends), f"{name} ended an answer at {len(ids)}, not at {min(ends)}"
    scores, picks = [], []
    for prompt, ids in list(zip(prompts, answers[::each], strict=True))[-4:]:
        logits = model(torch.tensor([prompt + ids[:-1]]), logits_to_keep=len(ids)).logits
        scores.append(logits[0].log_softmax(1))
        picks += ids
    scores = torch.cat(scores)
    picked = scores[range(len(picks)), picks]
    if not work.samples:
        assert (scores.amax(1) - picked).max() < NEAR_TIE, f"{name} did not pick the best tokens"
        return
    mean = (scores.exp() * scores).sum(1)
    variance = (scores.exp() * (scores - mean[:, None]) ** 2).sum()
    sigmas = (picked - mean).sum() / variance.sqrt()
    assert abs(sigmas) < 5, f"{name}'s log-probabilities are {sigmas:.0f} sigma from the model's"


def measure(row, rounds):
    """Run one row, check both sides' tokens, and return its cells of the table."""
    work, numbers = row.work, range(2, rounds + 2)
    with ExitStack() as stack:
        if isinstance(work.model, dict):
            work = replace(work, folder=stack.enter_context(tempfile.TemporaryDirectory()))
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(**work.model)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(work.folder)
        reference(work.folder)  # while the folder is there
        setups = {"polyshard": ("ours.generate", row.ours)} | row.setups
        sides = {
            name: stack.enter_context(Side(1, work, maker, **options))
            for name, (maker, options) in setups.items()
        }
        for side in sides.values():
            side.step(-1)
        first = {name: side.step(1)[1] for name, side in sides.items()}
        if work.samples:  # whose rounds are long
            limit = CONTENDER * min(first[name] for name in row.setups)
            sides = {k: x for k, x in sides.items() if k not in row.setups or first[k] < limit}
        steps = dict(zip(sides, take_turns([*sides.values()], numbers), strict=True))
        tokens = {k: np.array([sum(map(len, x)) for x in each[0]]) for k, each in steps.items()}
        seconds = {name: np.array(each[1]) for name, each in steps.items()}
        if not work.samples:  # only decoding steps count, so the prefill is taken out
            prefills = take_turns([*sides.values()], [-n for n in numbers])
            for name, prefill in zip(sides, prefills, strict=True):
                tokens[name] -= len(work.lengths)
                seconds[name] -= min(prefill[1])
    rates = {name: tokens[name] / seconds[name] for name in sides}
    peer = max(rates.keys() & row.setups, key=lambda name: np.median(rates[name]))
    both = "polyshard", peer
    for name in both:
        check(name, work, numbers[0], steps[name][0][0])

    a, b = (np.median(rates[name]) for name in both)
    ratios = rates["polyshard"] / rates[peer]
    if work.samples:
        lengths = (tokens[name].mean() / (len(work.lengths) * work.samples) for name in both)
        note = "mean lengths {:.0f} and {:.0f}".format(*lengths)
    else:
        weights = reference(work.folder).num_parameters() * (4 if work.precision == "fp32" else 2)
        best = read_rate()
        shares = (rate / len(work.lengths) * weights / best for rate in (a, b))
        note = "{:.0%} and {:.0%} of {:.0f} GB/s".format(*shares, best / 1e9)
    spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
    return f"{a:,.1f}", f"{b:,.1f}", f"{np.median(ratios):.2f}x", spread, f"{note}; {peer}"
