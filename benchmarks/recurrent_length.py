"""The time and the peak memory of one recurrent layer for a token, as a document grows. Linux.

The layer is a whole Gated DeltaNet with its projections, forward and backward, on a CPU. It is
timed on batches of equally many tokens, and on one document alone, whose tensors at some length
outgrow the caches and the heap. Each backend runs in a process of its own.
"""

import argparse
import ctypes
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from side import resident
from work import qwen3_5

import polyshard
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import Sample
from polyshard.core.batch.step import Step
from polyshard.core.nn.module import walk
from polyshard.models.families.qwen3_5 import GatedDeltaNet, Qwen3_5TextSpec

LENGTHS = (2048, 4096, 8192, 16384)
HIDDEN = 512


def new_layer(backend):
    fields = qwen3_5(HIDDEN) | {"num_hidden_layers": 1, "vocab_size": 8}
    del fields["model_type"]
    model = polyshard.build(Qwen3_5TextSpec(**fields), polyshard.init(backend, device="cpu"))
    return next(x for _, x in walk(model.ops, model, "") if isinstance(x, GatedDeltaNet))


def both_passes(layer, lengths):
    """Return the seconds of both passes over documents of those lengths."""
    ops, rng = layer.ops, np.random.default_rng(0)
    grad = ops.tensor(rng.standard_normal((sum(lengths), HIDDEN), np.float32))
    batch = Batch.of([Sample.blank(*each) for each in enumerate(lengths)], Step())
    x, start = ops.detach(grad, requires_grad=True), time.perf_counter()
    ops.backward([layer(x, None, batch)], [grad])
    ops.finish_queued_work()
    return time.perf_counter() - start


def peak(layer, length):
    """Return the bytes by which both passes over one document raise the resident memory."""
    ctypes.CDLL(None).malloc_trim(0)  # gives back what the heap has kept of shorter ones
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    both_passes(layer, [length])
    return resident("VmHWM") - before


def measure(backend, rounds):
    layer, tokens = new_layer(backend), LENGTHS[-1]
    both_passes(layer, [64])
    show(f"{backend}, KiB", [peak(layer, length) / length / 1024 for length in LENGTHS])
    in_batches, alone = [[n] * (tokens // n) for n in LENGTHS], [[n] for n in LENGTHS]
    for name, batches in (("µs", in_batches), ("µs alone", alone)):
        turns = [[both_passes(layer, each) / sum(each) for each in batches] for _ in range(rounds)]
        show(f"{backend}, {name}", np.median(turns, 0) * 1e6)


def show(name, figures):
    growth = figures[-1] / figures[0]
    print(f"{name:<22}", *(f"{x:7.1f}" for x in figures), f"{growth:7.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["torch", "paddle", "oneflow"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if len(options.backends) == 1:
        measure(options.backends[0], options.rounds)
        return
    print(f"{'for a token, at length':<22}", *(f"{n:>7,}" for n in LENGTHS), "  growth", flush=True)
    for backend in filter(find_spec, options.backends):
        subprocess.run(
            [sys.executable, __file__, backend, f"--rounds={options.rounds}"], check=True
        )


if __name__ == "__main__":
    main()
