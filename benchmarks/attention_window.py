"""The time of attention with a sliding window, over that of full causal attention.

Each backend runs in a process of its own, with the kernels that it would choose in a model.
"""

import argparse
import statistics
import subprocess
import sys
import time

import numpy as np

import polyshard
from polyshard.core.attention.call import Call, Sequences

HEADS, KV_HEADS, DIM = 8, 4, 64


def seconds(mesh, arrays, window, backward):
    ops, length = mesh.backend, len(arrays[0])
    q, k, v = (ops.detach(ops.tensor(x), requires_grad=backward) for x in arrays)
    start = time.perf_counter()
    out = mesh.attend(Call(q, k, v, Sequences((length,), (length,)), DIM**-0.5, window=window))
    if backward:
        ops.backward([out], [ops.detach(q)])
    for x in map(ops.grad, (q, k, v)) if backward else [out]:
        ops.numpy(x[:1])  # waits for a framework that queues its work
    return time.perf_counter() - start


def measure(backend, options):
    mesh, rng = polyshard.init(backend), np.random.default_rng(0)
    shapes = ((options.length, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    for backward, passes in ((False, "forward"), (True, "both")):
        rounds = [
            [seconds(mesh, arrays, window, backward) for window in (options.window, None)]
            for _ in range(1 + options.rounds)
        ]
        sliding, full = map(statistics.median, zip(*rounds[1:], strict=True))
        print(
            f"{backend:<10}{passes:<10}{sliding:8.2f}{full:8.2f}{sliding / full:8.2f}", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["torch", "paddle", "oneflow"])
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if len(options.backends) == 1:
        measure(options.backends[0], options)
        return
    print(f"{'backend':<10}{'passes':<10}{'window':>8}{'full':>8}{'ratio':>8}", flush=True)
    flags = [f"--{name}={getattr(options, name)}" for name in ("length", "window", "rounds")]
    for backend in options.backends:
        subprocess.run([sys.executable, __file__, backend, *flags], check=True)


if __name__ == "__main__":
    main()
