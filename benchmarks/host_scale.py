"""A rank's host time and memory for one step, as dp grows at a fixed batch for each rank.

The real data set and trainer run on the shape-only backend, so nothing but the host's work counts.
"""

import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

from work import llama

from polyshard.core.job import environment
from polyshard.core.shapes.backend import shape_mesh
from polyshard.training.config import RunConfig
from polyshard.training.run import Run

SAMPLES, LENGTH = 8, 4096  # for each rank


def measure(text, dp, zero):
    """Return the last rank's median seconds for a step, and its peak bytes."""
    config = RunConfig.parse(
        {
            "out": str(text.with_name("run")),
            "model": {
                "type": "llama",
                **llama(64, 128, 4, 4, 2, 256),
                "max_position_embeddings": LENGTH,
            },
            "data": {"path": str(text), "tokenizer": "bytes", "seq_len": LENGTH},
            "parallel": {"dp": dp, "zero": zero},
            "train": {"batch_size": SAMPLES * dp},
        }
    )
    run = Run.read(config)
    trainer = run.trainer(shape_mesh(config.parallel.layout, dp - 1))

    def step(number):
        start = time.perf_counter()
        trainer.take_step(number, run.dataset.step(0, number, config.train.batch_size))
        return time.perf_counter() - start

    seconds = statistics.median(map(step, range(1, 16)))
    tracemalloc.start()
    step(16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def main():
    with tempfile.TemporaryDirectory() as folder, environment(POLYSHARD_CACHE=folder):
        text = Path(folder, "text.txt")
        text.write_text("the same run, wherever it runs. " * 30_000)
        for zero in (0, 3):
            for dp in (1, 2, 8, 64, 1024):
                seconds, peak = measure(text, dp, zero)
                print(f"zero={zero} dp={dp:<5}{seconds * 1e3:6.1f} ms {peak / 2**20:6.2f} MiB")


if __name__ == "__main__":
    main()
