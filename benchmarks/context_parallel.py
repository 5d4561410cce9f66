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
from functools import partial
from pathlib import Path

import numpy as np
import torch
from side import resident
from state_memory import EXACT
from work import llama, packed_positions

import polyshard
from polyshard.core.attention.call import Call
from polyshard.core.batch.sample import Sample, shift
from polyshard.core.parallel.context import Exchange, Team, teams_of
from polyshard.training.config import RunConfig
from polyshard.training.run import Run

LENGTH = 16384
METHODS = "exchanging heads", "gathering keys", "a ring"
HEADS = [(4, 2), (3, 1), (3, 3)]  # and KV heads. Four ranks divide the queries of the last two


def step(heads, kv_heads, cp, is_packed):
    """Train one long step. Return the mesh, and this rank's activation bytes and attention work."""
    model = llama(48 * heads, 128 * heads, 4, heads, kv_heads, 256)
    model |= {"type": "llama", "max_position_embeddings": LENGTH}
    sections = {"model": model, "parallel": {"cp": cp}, "data": {"path": "-"}, "out": "-"}
    mesh = polyshard.init("torch", device="cpu", cp=cp)
    trainer = Run.without_data(RunConfig.parse(sections)).trainer(mesh)
    work = []
    attend = type(mesh.attend).__call__

    def counting(self, call):
        work.append(call.q.shape[1] * call.sequences.pairs(call.window))
        return attend(self, call)

    type(mesh.attend).__call__ = counting
    for length in (64, LENGTH):
        work.clear()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        ids = np.arange(length) % 256
        positions = packed_positions(1, length)[0] if is_packed else np.arange(length)
        trainer.take_step(1, [Sample.from_positions(0, ids, positions, shift(ids))])
    return mesh, [resident("VmHWM") - before, sum(work)]


def ring(cp, q, k, v):
    """Run zigzag ring attention on two ranks, forward and backward, with messages that overlap.

    Rank 0 has the first and the last quarter of the tokens. Tensors are [1, heads, tokens, dim].
    """
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    half, everything = q.shape[2] // 2, np.s_[:]
    rows, keys = (everything, np.s_[:, :, :half]) if cp.rank else (np.s_[:, :, half:], everything)

    def swap(x):
        sent, received = cp.begin_send(x, 1 - cp.rank), cp.begin_recv(x.shape, x, 1 - cp.rank)

        def wait():
            sent()
            return received()

        return wait

    arriving = swap(torch.stack([k, v]))
    out, lse = forward(q, k, v, is_causal=True)
    more, its = forward(q[rows], *(x[keys] for x in arriving()))
    out[rows].lerp_(more, (its - lse[rows]).sigmoid()[..., None])
    lse[rows] = torch.logaddexp(lse[rows], its)

    arriving = swap(torch.stack([k, v]))
    grad = torch.ones_like(out)
    dq, *own = backward(grad, q, k, v, out, lse, 0.0, True)
    seen = [x[keys] for x in arriving()]
    leaving = torch.zeros(2, *k.shape)
    more, leaving[0][keys], leaving[1][keys] = backward(
        grad[rows], q[rows], *seen, out[rows], lse[rows], 0.0, False
    )
    dq[rows] += more
    return (torch.stack(own) + swap(leaving)())[0], [q, k, v, out]


def exchanged(mesh, exchange, *qkv):
    """Run attention through `exchange`, and return the keys' gradient and the tensors held."""
    inputs = [x.detach().requires_grad_() for x in qkv]
    q, k, v = exchange.scatter(*inputs)
    y = mesh.attend(Call(q, k, v, exchange.sequences, q.shape[-1] ** -0.5))
    exchange.combine(y.reshape(len(y), -1)).sum().backward()
    return inputs[1].grad, [q, k, v, y]


def methods(heads, kv_heads, length):
    """Measure the seconds and bytes of one layer's attention, both passes, by each method."""
    mesh = polyshard.init("torch", device="cpu", cp=2)
    torch.manual_seed(0)
    rank = mesh.rank
    wholes = [torch.randn(length, n, 64) for n in (heads, kv_heads, kv_heads)]
    qkv = [x.chunk(2)[rank] for x in wholes]
    ways = []
    for teams in (teams_of(heads, kv_heads, 2), [Team(range(heads), list(range(kv_heads)))]):
        exchange = Exchange(mesh.cp, teams, [length], np.arange(length), None, qkv[0])
        ways.append(partial(exchanged, mesh, exchange, *qkv))
    zigzag = (torch.cat([x.chunk(4)[rank], x.chunk(4)[3 - rank]]) for x in wholes)
    ways.append(partial(ring, mesh.cp, *(x.transpose(0, 1)[None] for x in zigzag)))
    seconds, held, norms = [[] for _ in ways], {}, {}
    for i, way in list(enumerate(ways)) * 11:
        mesh.world.exchange(None)
        start = time.perf_counter()
        key_grad, saved = way()
        seconds[i].append(time.perf_counter() - start)
        held[i] = sum(x.nbytes for x in saved)
        norms[i] = sum(mesh.world.exchange(key_grad.double().square().sum().item()))
    assert np.allclose(list(norms.values()), norms[0], 1e-4), "the methods disagree"
    return mesh, [*map(statistics.median, seconds), *held.values()]


def on_ranks(ranks, function, *arguments, environment=()):
    """Call one of this file's functions on new ranks, and return each one's figures."""
    command = [sys.executable, "-m", "polyshard", "launch", f"--nproc={ranks}", __file__]
    command += [function.__name__, json.dumps(arguments)]
    output = subprocess.check_output(command, env=os.environ | dict(environment), timeout=1800)
    return np.array(json.loads(output))


def print_memory():
    for heads in HEADS:
        for is_packed in (False, True):
            alone, ranks = (
                on_ranks(n, step, *heads, n, is_packed, environment=EXACT) for n in (1, 4)
            )
            most, busiest = ranks.max(0)
            least = ranks[:, 1].min()
            print(
                f"heads {heads}, {'packed' if is_packed else 'one document'}: "
                f"{most / 2**20:.0f} MiB at cp=4 and {alone[0, 0] / 2**20:.0f} at cp=1 "
                f"({most / alone[0, 0]:.2f}); the most work is {busiest / least:.3f} of the least",
                flush=True,
            )


def print_methods():
    for shape in [(8, 2, 8192), (8, 8, 8192), (8, 2, 1024)]:
        figures = zip(METHODS, *on_ranks(2, methods, *shape).max(0).reshape(2, -1), strict=True)
        each = (f"{name} {s * 1000:.0f} ms and {held / 2**20:.1f} MiB" for name, s, held in figures)
        print(f"heads, KV heads and length {shape}: {', '.join(each)}", flush=True)


def main(parts):
    if "memory" in parts:
        print_memory()
    if "methods" in parts:
        print_methods()


if __name__ == "__main__":
    if "RANK" in os.environ:
        mesh, figures = globals()[sys.argv[1]](*json.loads(sys.argv[2]))
        everyones = mesh.world.exchange(figures)
        if mesh.rank == 0:
            print(json.dumps(everyones))
    else:
        main(sys.argv[1:] or ["memory", "methods"])
