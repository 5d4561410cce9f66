"""The recurrent layers' kernels on a GPU, as chosen and plain: time and peak memory, in bf16."""

import argparse
import faulthandler
import logging
import signal
import statistics
import sys
import time

import torch

import polyshard
from polyshard.core.kernels.documents import Documents
from polyshard.core.kernels.recurrence import Operands

# Key heads, heads, their two widths, and whether there is a beta.
RULES = {"Qwen3.5": (16, 32, 128, 128, True), "Nemotron 3": (8, 64, 128, 64, False)}
BATCHES = {"ragged": (8, 5, 2, 1), "long": (32,)}  # each one's lengths, in units of --unit tokens


def measure(call, on_gpu):
    """Return the median seconds of a call, and its peak bytes above the inputs."""
    seconds = []
    for number in range(7):
        if on_gpu and number == 2:  # by now the kernels are compiled and tuned
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        call()
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return statistics.median(seconds[2:]), peak


def calls(ops, rule, unit):
    """Yield the name of each timing, and its call. Those of training take both passes."""
    key_heads, heads, key_dim, value_dim, has_beta = rule

    def random(*shape, dtype=torch.bfloat16):
        return (torch.rand(*shape, device=ops.device, dtype=dtype) / 8).requires_grad_()

    def operands_of(tokens):
        q, k = (random(tokens, key_heads, key_dim) for _ in "qk")
        rate, beta = (random(tokens, heads, dtype=torch.float32) for _ in range(2))
        return Operands(q, k, random(tokens, heads, value_dim), -rate, beta if has_beta else None)

    def both_passes(kernel, arguments, inputs, grad):
        return lambda: torch.autograd.grad(kernel(*arguments), inputs, grad.detach())

    for batch, units in BATCHES.items():
        operands = operands_of(sum(units) * unit)
        documents = Documents(ops, [n * unit for n in units], operands.v)
        channels = 2 * key_heads * key_dim + heads * value_dim
        x, weight = random(documents.tokens, channels), random(channels, 4)
        arguments = x, weight, None, documents
        yield f"causal_conv, {batch}", both_passes(ops.causal_conv, arguments, [x, weight], x)
        arguments = operands, documents
        yield (
            f"recurrence, {batch}",
            both_passes(ops.recurrence, arguments, operands.tensors, operands.v),
        )

    rows = torch.arange(max(unit // 16, 1), device=ops.device)
    states = torch.zeros(len(rows), heads * key_dim * value_dim, device=ops.device)
    step, tokens = torch.no_grad()(ops.recurrence_step), operands_of(len(rows))
    yield f"recurrence_step, {len(rows)} rows", lambda: step(tokens, states, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--unit", type=int, default=512, help="tokens in a unit of length")
    options = parser.parse_args()
    faulthandler.register(signal.SIGUSR2, chain=True)  # `make gpu` sends it when time is up
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("polyshard").setLevel(logging.INFO)  # which gives each kernel's choice

    for kernels in ("plain", "auto"):
        ops = polyshard.init("torch", device=options.device, kernels=kernels).backend
        for model, rule in RULES.items():
            for name, call in calls(ops, rule, options.unit):
                seconds, peak = measure(call, ops.on_gpu)
                figures = f"{seconds * 1e3:8.2f} ms{peak >> 20:7} MiB"
                print(f"{kernels:<7}{model:<12}{name:<26}{figures}", flush=True)


if __name__ == "__main__":
    main()
