"""Resident memory of QLoRA: what the 4-bit matrices take, and the peak while a model is loaded.

Linux, on a CPU, with the allocator as users have it. Each case has new processes, which first do
the same with a tiny model. What they hold by then is the framework itself, and is subtracted.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from side import QUIET, resident
from work import llama

import polyshard
from polyshard.core.machine import heap
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models import find_model
from polyshard.models.build import build_empty
from polyshard.training.loop import Loop

SMOL = "HuggingFaceTB/SmolLM2-135M"
EXPERTS = {"moe_intermediate_size": 256, "num_experts": 32, "num_experts_per_tok": 4}
MODELS = {
    "tiny": ("llama", llama(64, 64, 1, 2, 2, 512), ml_dtypes.bfloat16),
    "untied": ("llama", llama(1024, 2816, 8, 16, 4, 16384), np.float32),
    "experts": ("qwen3_moe", llama(1024, 2816, 4, 16, 4, 16384) | EXPERTS, ml_dtypes.bfloat16),
    "transposed": ("gpt2", {}, np.float32),  # GPT-2 itself, whose head is tied
    # Nearly all of this one is matrices. At tp=2 a rank has 11008 / 8 columns, or 21.5 blocks.
    "matrices": ("llama", llama(2048, 2752, 16, 16, 16, 512), ml_dtypes.bfloat16),
}
CASES = [
    {"model": SMOL},
    {"model": SMOL, "by": "load"},
    {"model": SMOL, "by": "resume"},
    {"model": SMOL, "tp": 2},
    {"model": SMOL, "dp": 2, "zero": 3},
    {"model": SMOL, "by": "load", "dp": 2, "zero": 3},
    *({"model": name, "by": by} for name in list(MODELS)[1:4] for by in ("train", "load")),
    {"model": "matrices", "by": "load"},
    {"model": "matrices", "by": "load", "tp": 2},
]


def write_model(folder, kind, fields, dtype):
    """Write a model with random weights in Hugging Face's format."""
    declared = build_empty(find_model(kind)(**fields), shape_mesh()).declared()
    shapes = {piece.name: piece.shape for p in declared for piece in p.pieces}
    rng = np.random.default_rng(0)
    tensors = {name: (rng.random(x, np.float32) - 0.5).astype(dtype) for name, x in shapes.items()}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": kind, **fields}))


def run_config(folder, out, backend, source, parallel):
    return {
        "backend": backend,
        "device": "cpu",
        "out": f"{folder}/{out}",
        "model": {"from": source},
        "lora": {"quantize": "nf4"},
        "data": {"path": f"{folder}/text.txt", "tokenizer": "bytes", "seq_len": 8},
        "parallel": parallel,
        "train": {"steps": 2, "batch_size": 2},
    }


def on_rank(folder, backend, model, by="train", **parallel):
    """Write this rank's bytes before, at the peak and at the end, and the sizes of its weights.

    `by` is "load", "train", "resume", or "begin" for the step that a run then resumes from.
    """
    name = f"{backend}-{by}-{Path(model).name}-{'-'.join(parallel)}"

    def figures(model):
        peak, held = resident("VmHWM"), resident("VmRSS")
        weights = model.weights()
        sizes = [np.prod(p.tensor.shape) * (1 if p.sharding.in_nf4 else 4) for p in weights]
        in_nf4 = [p.sharding.in_nf4 for p in weights]
        values = sum(p.size for p in weights if p.sharding.in_nf4)
        return np.array([peak, held, sum(sizes), np.dot(sizes, in_nf4), values]).tolist()

    def until_first_step(source, out):
        if by == "load":
            mesh = polyshard.init(backend, device="cpu", **parallel)
            return figures(polyshard.load(source, mesh, lora={"quantize": "nf4"}))
        found = []
        if by != "begin":
            Loop.run_to_end = lambda loop, _: found.extend(figures(loop.trainer.model)) or {}
        config = run_config(folder, out.replace("begin", "resume"), backend, source, parallel)
        config["train"]["stop_after"] = 1 if by == "begin" else 2
        polyshard.train(config)
        return found

    until_first_step(f"{folder}/tiny", f"{name}-tiny")
    heap.release()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    found = until_first_step(model if model == SMOL else f"{folder}/{model}", name)
    Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps([before, *found]))


def measure(folder, backend, case):
    """Return `on_rank`'s figures for the rank with the highest peak, less the framework's own."""
    if case.get("by") == "resume":
        launch(folder, backend, case | {"by": "begin"})
    before, peak, held, *rest = max(launch(folder, backend, case), key=lambda x: x[1] - x[0])
    return peak - before, held - before, *rest


def launch(folder, backend, case):
    ranks = case.get("tp", 1) * case.get("dp", 1)
    command = [sys.executable, "-m", "polyshard", "launch", f"--nproc={ranks}", __file__]
    command.append(json.dumps({"folder": str(folder), "backend": backend, **case}))
    cache = {"POLYSHARD_CACHE": tempfile.mkdtemp(dir=folder)}  # so that digests are computed
    options = {"env": os.environ | QUIET | cache, "capture_output": True, "timeout": 1800}
    done = subprocess.run(command, text=True, **options)
    assert done.returncode == 0, done.stderr
    return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]


def prepare(folder):
    for name, model in MODELS.items():
        write_model(Path(folder, name), *model)
    Path(folder, "text.txt").write_text("the same run, wherever it runs. " * 100)


def report(folder, backend, case):
    peak, held, tensors, packed, values = measure(folder, backend, case)
    line = f"{backend} {case}: holds {held / 2**20:.0f} MiB, of which weights are "
    line += f"{tensors / 2**20:.0f}; the peak is {peak / held - 1:+.0%}"
    if case["model"] == "matrices":  # all that is not another tensor is put down to them
        line += f"; the matrices take {(held - tensors + packed) / (2 * values):.3f} of bf16's"
    print(line, flush=True)


def main(backends):
    with tempfile.TemporaryDirectory() as folder:
        prepare(folder)
        for backend in backends:
            for case in CASES:
                report(folder, backend, case)


if __name__ == "__main__":
    if "RANK" in os.environ:
        on_rank(**json.loads(sys.argv[1]))
    else:
        main(sys.argv[1:] or ["torch", "paddle", "oneflow"])
