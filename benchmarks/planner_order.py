"""The planner's estimates for layouts of two ranks, beside their measured steps.

The layouts take turns, step by step.
"""

import statistics
import tempfile
from contextlib import ExitStack
from dataclasses import replace

import transformers
from side import Side, take_turns
from work import works

from polyshard.tools.planner.hardware import CPU
from polyshard.tools.planner.search import Planner
from polyshard.training.config import ParallelConfig, RunConfig

WARMUP, ROUNDS = 2, 11
LAYOUTS = [
    {"dp": 2},
    {"tp": 2},
    {"cp": 2},
    {"pp": 2},
    {"pp": 2, "schedule": "zero-bubble"},
    {"dp": 2, "zero": 3},
    {"pp": 2, "recompute": True},
]


def estimate(work, recompute=False, **parallel):
    sections = {
        "model": {"type": "llama", **work.model},
        "train": {"batch_size": len(work.lengths)},
    }
    data = {"path": "-", "seq_len": work.lengths[0]}
    planner = Planner(RunConfig.parse(sections | {"data": data, "device": "cpu", "out": "-"}), CPU)
    return planner.plan(ParallelConfig.parse(parallel), 1, recompute).seconds


def main():
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        work = replace(works(on_gpu=False)["llama"], folder=folder)
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**work.model)).save_pretrained(
            folder
        )
        sides = [Side(2, work, "ours.train", micro_batch_size=1, **each) for each in LAYOUTS]
        steps = take_turns(list(map(stack.enter_context, sides)), range(1, WARMUP + ROUNDS + 1))
    rows = [
        (estimate(work, **x), str(x), its[1][WARMUP:])
        for x, its in zip(LAYOUTS, steps, strict=True)
    ]
    for planned, layout, seconds in sorted(rows):
        low, median, high = statistics.quantiles(seconds, n=4)
        print(f"{layout}: planned {planned:.2f} s, measured {median:.2f} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
