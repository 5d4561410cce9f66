"""Context parallelism on PyTorch: a rank's activations and attention work, and each method's time.

Activations are resident memory at the peak of a step, above that of a short step, with the
allocator told to return what is freed.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from side import resident
from state_memory import EXACT
from work import llama, packed_positions

import polyshard
from polyshard.core.nn.batch import Sample, shift
from polyshard.core.parallel.context import Exchange, Team, teams_of
from polyshard.training.config import RunConfig
from polyshard.training.run import Run

LENGTH = 16384
HEADS = [(4, 2), (3, 1), (3, 3)]  # and KV heads. Four ranks divide the queries of the last two


def step(heads, kv_heads, cp, is_packed):
    model = llama(48 * heads, 128 * heads, 4, heads, kv_heads, 256)
    model |= {"type": "llama", "max_position_embeddings": LENGTH}
    sections = {"model": model, "parallel": {"cp": cp}, "data": {"path": "-"}, "out": "-"}
    mesh = polyshard.init("torch", device="cpu", cp=cp)
    trainer, work = Run.without_data(RunConfig.parse(sections)).trainer(mesh), []
    attend = type(mesh.attend).__call__

    def counting(self, call):
        work.append(call.q.shape[1] * call.sequences.pairs(call.window))
        return attend(self, call)

    type(mesh.attend).__call__ = counting
    for length in (64, LENGTH):
        work.clear()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, ids = resident("VmRSS"), np.arange(length) % 256
        positions = packed_positions(1, length)[0] if is_packed else np.arange(length)
        trainer.step(1, [Sample(0, ids, positions, shift(ids))])
    return mesh, [resident("VmHWM") - before, sum(work)]


def methods(heads, kv_heads, length):
    """The seconds and the bytes of one layer's attention, forward and backward, by each method."""
    import torch

    from polyshard.core.attention.call import Call

    mesh = polyshard.init("torch", device="cpu", cp=2)
    qkv = [torch.randn(length // 2, n, 64, requires_grad=True) for n in (heads, kv_heads, kv_heads)]
    teams = teams_of(heads, kv_heads, 2), [Team(range(heads), list(range(kv_heads)))]
    ways = [Exchange(mesh.cp, each, [length], np.arange(length), None, qkv[0]) for each in teams]
    seconds, held = [[], []], [0, 0]
    for i, exchange in list(enumerate(ways)) * 7:
        mesh.world.exchange(None)
        start, (q, k, v) = time.perf_counter(), exchange.scatter(*qkv)
        y = mesh.attend(Call(q, k, v, exchange.sequences, 0.125))
        exchange.combine(y.reshape(len(y), -1)).sum().backward()
        seconds[i].append(time.perf_counter() - start)
        held[i] = sum(x.nbytes for x in (q, k, v, y))
    return mesh, [*map(statistics.median, seconds), *held]


def on_ranks(ranks, function, *arguments, environment=()):
    command = [sys.executable, "-m", "polyshard", "launch", f"--nproc={ranks}", __file__]
    command += [function.__name__, json.dumps(arguments)]
    output = subprocess.check_output(command, env=os.environ | dict(environment), timeout=1800)
    return np.array(json.loads(output))


def main(parts):
    for heads in HEADS if "memory" in parts else ():
        for is_packed in (False, True):
            alone, ranks = (
                on_ranks(n, step, *heads, n, is_packed, environment=EXACT) for n in (1, 4)
            )
            (most, busiest), least = ranks.max(0), ranks[:, 1].min()
            print(
                f"heads {heads}, {'packed' if is_packed else 'one document'}: "
                f"{most / 2**20:.0f} MiB at cp=4 and {alone[0, 0] / 2**20:.0f} at cp=1 "
                f"({most / alone[0, 0]:.2f}); the most work is {busiest / least:.3f} of the least",
                flush=True,
            )
    for shape in [(8, 2, 8192), (8, 8, 8192), (8, 2, 1024)] if "methods" in parts else ():
        by_heads, by_keys, *held = on_ranks(2, methods, *shape).max(0)
        print(
            f"heads, KV heads and length {shape}: exchanging heads {by_heads * 1000:.0f} ms and "
            f"{held[0] / 2**20:.1f} MiB, gathering keys {by_keys * 1000:.0f} ms and "
            f"{held[1] / 2**20:.1f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    if "RANK" in os.environ:
        mesh, figures = globals()[sys.argv[1]](*json.loads(sys.argv[2]))
        if (everyones := mesh.world.exchange(figures)) and mesh.rank == 0:
            print(json.dumps(everyones))
    else:
        main(sys.argv[1:] or ["memory", "methods"])
