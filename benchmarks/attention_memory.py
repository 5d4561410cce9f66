"""Peak memory of causal attention, forward and backward, as the length grows. Linux, on a CPU.

Each figure is the rise in a fresh process's peak resident memory, after a small call to warm up.
"""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import polyshard
from polyshard.core.attention.call import Call, Sequences

LENGTHS = (1024, 2048, 4096, 8192)
HEADS, KV_HEADS, DIM = 8, 4, 64


def mebibytes(field):
    """Return one field of this process's memory status, in MiB."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def rise(mesh, length):
    """Return the MiB by which both passes of attention raise the peak memory."""
    ops, rng = mesh.backend, np.random.default_rng(0)
    shapes = [(length, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]
    *inputs, grad = (ops.tensor(rng.standard_normal(shape, np.float32)) for shape in shapes)
    q, k, v = (ops.detach(x, requires_grad=True) for x in inputs)
    ops.numpy(grad[:1])  # waits for a framework that queues its work
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = mebibytes("VmRSS")
    ops.backward([mesh.attend(Call(q, k, v, Sequences((length,), (length,)), DIM**-0.5))], [grad])
    ops.numpy(ops.grad(k)[:1])
    return mebibytes("VmHWM") - before


def main():
    print(f"{'MiB at length':<14}", *(f"{n:>7,}" for n in LENGTHS), " growth over 8x the length")
    for backend in filter(find_spec, ("torch", "paddle", "oneflow")):
        commands = ([sys.executable, __file__, backend, str(length)] for length in LENGTHS)
        peaks = [float(subprocess.check_output(command, timeout=600)) for command in commands]
        print(
            f"{backend:<14}", *(f"{peak:7.0f}" for peak in peaks), f" {peaks[-1] / peaks[0]:.1f}x"
        )
    print(f"{'all scores':<14}", *(f"{HEADS * n * n * 4 / 2**20:7.0f}" for n in LENGTHS), " 64.0x")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        mesh = polyshard.init(sys.argv[1], device="cpu")
        rise(mesh, 16)
        print(rise(mesh, int(sys.argv[2])))
