"""Resident memory over 5,000 steps, which shows any leak or any creep of the heap.

Mapped files are left out, since the kernel may drop their pages. The model is small and has experts
and dropout, and the batches are ragged.
"""

import subprocess
import sys

import numpy as np
from side import resident
from work import llama

import polyshard
from polyshard.core.batch.sample import Sample, shift
from polyshard.training.config import RunConfig
from polyshard.training.run import Run

STEPS, WARM = 5000, 500
MODEL = {"type": "qwen3_moe", **llama(32, 64, 1, 4, 2, 64), "attention_dropout": 0.1}
MODEL |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LAYOUTS = [{}, {"cp": 2, "ep": 2, "zero": 3, "schedule": "zero-bubble"}]


def on_rank(backend, parallel):
    train = {"steps": STEPS, "balance_loss": 0.01}
    sections = {"model": MODEL, "parallel": parallel, "train": train, "data": {"path": "-"}}
    config = RunConfig.parse(sections | {"out": "-"})
    mesh = polyshard.init(backend, device="cpu", **config.parallel.layout.shown)
    trainer = Run.without_data(config).trainer(mesh)
    rng = np.random.default_rng(0)
    sizes = []
    for number in range(1, STEPS + 1):
        rows = [rng.integers(0, 64, rng.integers(4, 32)) for _ in range(2)]
        samples = [
            Sample.from_positions(i, x, np.arange(len(x)), shift(x)) for i, x in enumerate(rows)
        ]
        trainer.take_step(number, samples)
        if number in (WARM, STEPS // 2, STEPS):
            sizes.append(resident("RssAnon") / 2**20)
    sizes = max(mesh.world.exchange(sizes), key=lambda each: each[-1] - each[0])
    if mesh.rank == 0:
        figures = ", ".join(f"{size:.1f}" for size in sizes)
        print(f"{backend} {parallel}: {figures} MiB after steps {WARM}, {STEPS // 2} and {STEPS}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:
        on_rank(sys.argv[2], LAYOUTS[int(sys.argv[3])])
    else:
        for backend in sys.argv[1:] or ["torch", "paddle", "oneflow"]:
            for i, parallel in enumerate(LAYOUTS):
                ranks = 2 if parallel else 1
                launch = [sys.executable, "-m", "polyshard", "launch", f"--nproc={ranks}"]
                subprocess.run(
                    [*launch, __file__, "rank", backend, str(i)], check=True, timeout=3600
                )
