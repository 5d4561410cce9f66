"""The planner's peak for a step of GRPO and of distillation, beside real ranks' resident memory.

The method is that of state_memory.py. The models are random and have no end token, so every answer
has its full length.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from side import resident
from state_memory import EXACT
from work import llama

import polyshard
from polyshard.data.prompt_sets import PromptRow, prompt_sample
from polyshard.models import find_model
from polyshard.tools.planner.hardware import CPU
from polyshard.tools.planner.search import Planner
from polyshard.training.config import RunConfig
from polyshard.training.run import Run

MODELS = {"student": llama(256, 512, 6, 4, 4, 2048), "teacher": llama(512, 1024, 6, 4, 4, 2048)}
TINY = llama(16, 16, 2, 4, 4, 2048)
GRPO = {"objective": "grpo", "rewards": [f"{__file__}:first_id"], "max_completion_length": 96}
DISTILL = {"objective": "distill", "batch_size": 16}
CASES = [
    {"train": GRPO | {"kl_coef": 0.1, "batch_size": 2}},
    {"train": GRPO | {"batch_size": 16, "recompute": True}},  # in which the cache is the most
    {"train": GRPO | {"kl_coef": 0.1, "batch_size": 4}, "parallel": {"tp": 2}},
    {"train": DISTILL},
    {"train": DISTILL, "parallel": {"pp": 2}},
    {"train": DISTILL, "parallel": {"dp": 2, "zero": 3}},
]


def first_id(completion_ids, **rest):
    return [ids[0] for ids in completion_ids]


def planned(case, folder, suffix=""):
    train = case["train"] | {"micro_batch_size": 1}
    if train["objective"] == "distill":
        train["teacher"] = f"{folder}/teacher{suffix}"
    sections = {"model": {"from": f"{folder}/student{suffix}"}, "out": "-", "device": "cpu"}
    sections |= {"data": {"path": "-", "seq_len": 128}, "parallel": case.get("parallel", {})}
    config = RunConfig.parse(sections | {"train": train})
    return config, Planner(config, CPU)


def on_rank(case, folder):
    """Take a step on this rank. Rank 0 prints the largest peak, in MiB."""

    def step(config, planner):
        work, rng = planner.work, np.random.default_rng(0)
        samples = [work.sample] * config.train.batch_size
        if work.answers.per_sample:
            prompts = rng.integers(work.spec.vocab_size, size=[len(samples), work.prompt_length])
            samples = [
                prompt_sample(
                    work.spec, i, ids, PromptRow("row", ids.tolist(), work.answers.length)
                )
                for i, ids in enumerate(prompts)
            ]
        Run.without_data(config).trainer(mesh).take_step(1, samples)

    prepared = planned(case, folder)
    mesh = polyshard.init("torch", device="cpu", **prepared[0].parallel.layout.degrees)
    step(*planned(case, folder, "-tiny"))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    step(*prepared)
    peak = max(mesh.world.exchange(resident("VmHWM") - before))
    if mesh.rank == 0:
        print(peak / 2**20)


def main(folder):
    mesh = polyshard.init("torch", device="cpu")
    for name, fields in (MODELS | {f"{name}-tiny": TINY for name in MODELS}).items():
        spec = find_model("llama")(**fields | {"eos_token_id": None})
        polyshard.save(polyshard.build(spec, mesh), f"{folder}/{name}")
    for case in CASES:
        config, planner = planned(case, folder)
        guess = planner.plan(config.parallel, 1, config.train.recompute).memory.peak / 2**20
        launch = [sys.executable, "-m", "polyshard", "launch"]
        launch += [f"--nproc={config.parallel.layout.size}", __file__, json.dumps(case), folder]
        peak = float(subprocess.check_output(launch, env=os.environ | EXACT, timeout=900))
        print(f"{case}: planned {guess:.0f} MiB, measured {peak:.0f} MiB ({guess / peak - 1:+.0%})")


if __name__ == "__main__":
    if sys.argv[1:]:
        on_rank(json.loads(sys.argv[1]), sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(temporary)
