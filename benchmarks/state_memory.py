"""Resident memory of real ranks: divided state, recomputation, the planner's peak, and loading.

Linux, on a CPU, with PyTorch. The allocator is told to return what is freed, so that the figures
count tensors. Each is the largest over ranks, above a rank that has trained a tiny model.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from side import resident
from work import llama

import polyshard
from polyshard.tools.planner.hardware import CPU
from polyshard.tools.planner.search import Planner
from polyshard.training.config import RunConfig
from polyshard.training.run import Run

MODEL = {"type": "llama", **llama(384, 1024, 12, 6, 2, 2048)}
EXPERTS = MODEL | {"type": "qwen3_moe", "num_hidden_layers": 4, "moe_intermediate_size": 256}
EXPERTS |= {"num_experts": 32, "num_experts_per_tok": 4}
WIDE = {"type": "llama", **llama(1024, 4096, 8, 16, 4, 2048)}  # whose matrices matter in 4 bits
WIDE_EXPERTS = EXPERTS | llama(1024, 4096, 4, 16, 4, 2048) | {"moe_intermediate_size": 512}
# Every token takes every expert, so the load is as even as the planner assumes.
EVEN_EXPERTS = WIDE_EXPERTS | {"num_experts": 4, "moe_intermediate_size": 2048}
NF4 = {"quantize": "nf4"}
PLANNED = [
    {"tp": 2, "sequence": True},
    {"pp": 2, "dp": 2, "zero": 1},
    {"pp": 2, "schedule": "interleaved", "recompute": True},
    {"model": EXPERTS, "dp": 2, "ep": 2, "zero": 1},
    {"cp": 2, "length": 1024},
    {"cp": 4, "zero": 3, "length": 2048},
    {"pp": 2, "schedule": "zero-bubble"},
    {"pp": 4, "schedule": "zero-bubble", "recompute": True},
    {"pp": 2, "cp": 2, "zero": 2, "schedule": "zero-bubble", "length": 1024},
    {"model": WIDE, "lora": NF4, "length": 128},
    {"model": WIDE, "lora": NF4, "dp": 2, "zero": 3, "recompute": True},
    {"model": WIDE_EXPERTS, "lora": NF4, "length": 128},
    {"model": EVEN_EXPERTS, "lora": NF4, "dp": 4, "ep": 4, "length": 64},
]
EXACT = {"MALLOC_MMAP_THRESHOLD_": "4096", "THP_MEM_ALLOC_ENABLE": "0", "MKL_DISABLE_FAST_MM": "1"}
SMOL = "HuggingFaceTB/SmolLM2-135M"


def planned(model=MODEL, length=512, recompute=False, lora=None, **parallel):
    train = {"batch_size": 8, "micro_batch_size": 2, "recompute": recompute}
    sections = {"model": model, "parallel": parallel, "train": train, "out": "-", "device": "cpu"}
    config = RunConfig.parse(sections | {"lora": lora, "data": {"path": "-", "seq_len": length}})
    return config, Planner(config, CPU)


def on_rank(case):
    """Measure one case on this rank. Rank 0 prints the figures that `measure` returns."""

    def steps(config, planner):
        run = Run(config, planner.work.spec, None, None, None, None, adapter=planner.adapter)
        trainer = run.trainer(mesh)
        loss = trainer.forward_backward(1, [planner.work.sample] * 8)
        held = resident("RssAnon")
        trainer.update(1, loss)
        with_moments = resident("RssAnon")
        trainer.masters.state.clear()
        return held, with_moments - resident("RssAnon")

    loads = case.pop("load", False)
    mesh = polyshard.init("torch", device="cpu", **planned(**case)[0].parallel.layout.degrees)
    steps(*planned(**case | {"model": case.get("model", MODEL) | llama(24, 16, 4, 6, 2, 64)}))
    prepared = planned(**case)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, base = resident("VmRSS"), resident("RssAnon")
    if loads:
        polyshard.load(SMOL, mesh)
        held, moments = base, 0
    else:
        held, moments = steps(*prepared)
    figures = mesh.world.exchange([moments, held - base, resident("VmHWM") - before])
    if mesh.rank == 0:
        print(json.dumps((np.max(figures, 0) / 2**20).tolist()))


def measure(**case):
    """Return the MiB of optimizer state, of all state, and at the peak."""
    ranks = case.get("tp", 1) * case.get("pp", 1) * case.get("dp", 1) * case.get("cp", 1)
    command = [sys.executable, "-m", "polyshard", "launch", f"--nproc={ranks}", __file__]
    output = subprocess.check_output(
        [*command, json.dumps(case)], env=os.environ | EXACT, timeout=900
    )
    return json.loads(output)


def main():
    for zero in range(4):
        moments, state, _ = measure(dp=4, zero=zero, length=16)
        print(f"dp=4 zero={zero}: optimizer {moments:.0f} MiB, all state {state:.0f} MiB")
    for ep in (1, 2, 4):
        options = {"dp": 4, "ep": ep, "length": 16}
        narrow = measure(model=EXPERTS | {"moe_intermediate_size": 1}, **options)[1]
        print(
            f"dp=4 ep={ep}: experts' state {measure(model=EXPERTS, **options)[1] - narrow:.0f} MiB"
        )
    for recompute in (False, True):
        _, state, peak = measure(recompute=recompute)
        print(f"recompute={recompute}: activations {peak - state:.0f} MiB")
    for case in PLANNED:
        config, planner = planned(**case)
        guess = planner.plan(config.parallel, 2, config.train.recompute).memory.peak / 2**20
        peak = measure(**case)[2]
        print(f"{case}: planned {guess:.0f} MiB, measured {peak:.0f} MiB ({guess / peak - 1:+.0%})")
    print(f"loading {SMOL} (513 MiB) at tp=2 pp=2: {measure(tp=2, pp=2, load=True)[2]:.0f} MiB")


if __name__ == "__main__":
    if sys.argv[1:]:
        on_rank(json.loads(sys.argv[1]))
    else:
        main()
