"""Polyshard's side of `make gpu`'s timing of decoding, with its steps captured or not."""

import functools
import statistics
import time
from unittest import mock

import numpy as np

import polyshard
from polyshard.core.errors import Uncapturable
from polyshard.core.nn.recurrent import Recurrence
from polyshard.generation.decoding import stream
from polyshard.generation.settings import Generation

ROUNDS = 3


@functools.cache
def load(folder, device, precision):
    return polyshard.load(folder, polyshard.init("torch", device=device), precision=precision)


def one_round(model, work, number, sampling):
    """Return the seconds of a whole generation, and those of its median step."""
    prompts, rows = list(work.batch(number, model.spec.vocab_size)[0]), len(work.lengths)
    settings = Generation(max_new_tokens=work.new_tokens, end_tokens=[], **sampling)
    start = time.perf_counter()
    times = [time.perf_counter() for _ in stream(model, prompts, settings)]
    assert len(times) == rows * work.new_tokens
    return time.perf_counter() - start, np.median(np.diff(times[rows - 1 :: rows]))


def measure(work, side):
    """Return the figures. Tokens/s include prefill and capture, and the time of a step does not."""
    model, replays = load(work.folder, work.device, work.precision), []
    spec, rows = model.spec, len(work.lengths)
    is_captured = side != "polyshard-uncaptured"
    sampling = {"top_p": 0.9, "logprobs": True} if side == "polyshard-top-p" else {}

    def capture(*arguments, real=model.ops.capture):
        if not is_captured:
            raise Uncapturable("this side is timed without")
        replay = real(*arguments)
        return lambda *inputs: replays.append(None) or replay(*inputs)

    with mock.patch.object(model.ops, "capture", capture):
        _, *rounds = (one_round(model, work, number, sampling) for number in range(1 + ROUNDS))
    assert len(replays) == is_captured * (1 + ROUNDS) * (work.new_tokens - 1), "steps fell back"
    whole, step = map(statistics.median, zip(*rounds, strict=True))

    # A step must read every weight once, and the keys, values and states of the median step.
    tokens = sum(work.lengths) + rows * work.new_tokens / 2
    itemsize = model.some_weight().itemsize
    states = [x.state_widths for x in model.modules() if isinstance(x, Recurrence)]
    width = (
        spec.head_dim or spec.hidden_size // spec.num_attention_heads
    ) * spec.num_key_value_heads
    cache = tokens * 2 * (spec.num_hidden_layers - len(states)) * width * itemsize
    cache += rows * sum(tail * itemsize + state * 4 for tail, state in states)
    return {
        "tokens_per_s": rows * work.new_tokens / whole,
        "step_seconds": step,
        "step_bytes": sum(p.nbytes for p in model.parameters()) + cache,
    }
