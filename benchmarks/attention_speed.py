"""Each PyTorch attention kernel on a GPU: time and peak memory, forward and backward, in bf16."""

import argparse
import faulthandler
import signal
import statistics
import time

import torch

import polyshard
from polyshard.core.attention.call import Call, Sequences
from polyshard.core.attention.kernel import Needs

HEADS, KV_HEADS, DIM = 32, 8, 128
BATCHES = {  # each one's lengths, in units of --unit tokens
    "dense": (8, 8, 8, 8),
    "ragged": (8, 5, 2, 1),
    "long": (32,),
    "window": (32,),
}


def measure(kernel, call):
    """Return the median seconds of both passes, and their peak bytes above the inputs."""
    on_gpu, seconds = call.q.is_cuda, []
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(7):
        start = time.perf_counter()
        torch.autograd.grad(kernel(call), (call.q, call.k, call.v), call.q.detach())
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:]), torch.cuda.max_memory_allocated() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--unit", type=int, default=512, help="tokens in a unit of length")
    options = parser.parse_args()
    faulthandler.register(signal.SIGUSR2, chain=True)  # `make gpu` sends it when time is up

    mesh = polyshard.init("torch", device=options.device)
    print(*mesh.backend.gpus()[:1], "torch", torch.__version__)
    for batch, units in BATCHES.items():
        lengths = tuple(n * options.unit for n in units)
        like = {"device": mesh.device, "dtype": torch.bfloat16, "requires_grad": True}
        q, k, v = (torch.randn(sum(lengths), h, DIM, **like) for h in (HEADS, KV_HEADS, KV_HEADS))
        window = 2 * options.unit if batch == "window" else None
        call = Call(q, k, v, Sequences(lengths, lengths), DIM**-0.5, window=window)
        # Two matmuls forward and four backward, each over what the mask leaves of the square.
        flops = 6 * HEADS * DIM * sum(n * n - (n - (window or n)) ** 2 for n in lengths)
        for name, kernel in mesh.attend.kernels.items():
            if refusal := kernel.refusal(Needs.of(mesh.backend, call)):
                print(f"{batch:<8}{name:<12}{refusal}")
                continue
            seconds, peak = measure(kernel, call)
            figures = (
                f"{seconds * 1e3:8.2f} ms{flops / seconds / 1e12:8.2f} TFLOP/s{peak >> 20:7} MiB"
            )
            print(f"{batch:<8}{name:<12}{figures}")


if __name__ == "__main__":
    main()
