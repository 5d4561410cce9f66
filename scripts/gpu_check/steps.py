"""The steps of `make gpu`, in the order in which they run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

HEADLINE, CHECKS, BENCHMARKS, PEERS = GROUPS = "headline", "checks", "benchmarks", "peers"
DEFAULT_GROUPS = HEADLINE, CHECKS, BENCHMARKS  # the other peers would not fit in ten minutes


@dataclass(frozen=True)
class Step:
    """One Python command of `make gpu`: a check or a benchmark."""

    name: str
    group: str  # the checks run side by side, and any other step has the machine to itself
    seconds: float  # its allowance, which it gets even if later steps then get nothing
    about: str
    arguments: tuple[str, ...]  # given to the Python interpreter
    device: str = "cpu"
    gpus: int = 0  # the fewest GPUs on which it makes sense

    @property
    def is_pytest(self) -> bool:
        return self.arguments[:2] == ("-m", "pytest")


def pytest(*arguments: str) -> tuple[str, ...]:
    plugins = "-p", "no:cacheprovider", "-p", "gpu_check.progress"
    return "-m", "pytest", "-q", "--tb=short", "--color=no", *plugins, *arguments


def all_steps(folder: Path, is_toy: bool, gpus: int) -> list[Step]:
    """Return every step. The benchmarks keep their weights and figures in `folder`."""
    device = "cpu" if is_toy else "cuda"
    shared = "cpu" if is_toy else "cuda:0"  # one device for all ranks

    def timing(name: str, seconds: float, about: str, group: str = BENCHMARKS) -> Step:
        arguments = ["benchmarks/gpu_training.py", name, str(folder), f"--device={device}"]
        if is_toy:
            arguments.append("--toy")
        return Step(name, group, seconds, about, tuple(arguments), device)

    def kernel_timing(name: str, seconds: float, about: str, script: str) -> Step:
        arguments = (
            f"benchmarks/{script}.py",
            f"--device={device}",
            f"--unit={2 if is_toy else 512}",
        )
        return Step(name, BENCHMARKS, seconds, about, arguments)

    def check(name: str, about: str, *options: str, file: str = "", on: str = device) -> Step:
        path = f"tests/gpu/test_{file or name}.py"
        return Step(name, CHECKS, 270, about, pytest("-m", "gpu", path, *options), on)

    kernels = pytest(*(f"polyshard_conformance/test_{x}.py" for x in ("kernels", "decoding")))
    tuned = "tuning or frozen"
    post, two, alone = "post_training", ("-k", "two_ranks"), ("-k", "not two_ranks")
    fitting = () if gpus > 3 else two  # the layouts that this many GPUs can hold
    nccl = check(
        "nccl", "The layouts over NCCL, if there are several GPUs", *fitting, file="layouts"
    )
    return [
        timing("training", 120, "Training at Llama-3.2-1B's shape, for the MFU", HEADLINE),
        timing("peer", 180, "The same training by compiled transformers", HEADLINE),
        Step("kernels", CHECKS, 270, "Each kernel against fp64, and capture", kernels, device),
        check("attention", "Each attention kernel against fp64"),
        check("models", "Each kind of layer in fp32, against the CPU"),
        check("bf16", "Training and gradients in bf16, against the CPU's fp32"),
        check("tuning", "LoRA, QLoRA, DPO, Muon and classifiers, against the CPU"),
        check("qlora", "QLoRA's kernels, memory, experts and generation"),
        check("waiting", "That the host does not wait for the device within a step"),
        check("generation", "That steps are captured, and give transformers' and the CPU's tokens"),
        check("recurrent", "Recurrent layers in bf16, in training and generation"),
        check("post-training", "GRPO and distillation, against the CPU", *alone, file=post),
        check("layouts", "Each axis of parallelism, on one GPU", "-k", f"not ({tuned})", on=shared),
        check("tuned-layouts", "Tuning under each axis", "-k", tuned, file="layouts", on=shared),
        check("post-layouts", "GRPO and distillation under each axis", *two, file=post, on=shared),
        check("commands", "Training, resuming, export, evaluation and tracing", on=shared),
        check("compiled-layers", "That train.compile changes no result", file="compile"),
        replace(nccl, gpus=2),
        timing("compile-speed", 90, "The speed of training with train.compile"),
        timing("decoding", 120, "The speed of decoding, captured and not, against transformers"),
        timing("grpo", 90, "The speed of GRPO, with its sampling"),
        timing("distill", 60, "The speed of distillation, with its teacher"),
        timing("experts", 60, "The speed of training an MoE model"),
        timing("muon", 60, "The speed of training with Muon"),
        timing("lora", 60, "The speed of LoRA at Llama 3 8B's shape"),
        timing("qlora-memory", 60, "QLoRA at Llama 3 8B's shape, against the planner's memory"),
        timing("qlora-speed", 120, "The speed of QLoRA, against LoRA and PEFT on bitsandbytes"),
        timing("packed", 60, "The speed of training on packed rows"),
        timing("hybrid", 180, "The speed of training and decoding at Qwen3.5-0.8B's shape"),
        kernel_timing(
            "attention-speed", 60, "The speed of each attention kernel", "attention_speed"
        ),
        kernel_timing(
            "recurrence-speed", 180, "The speed of the recurrent kernels", "gpu_recurrence"
        ),
        timing("eager-peer", 90, "Uncompiled transformers on dense and packed rows", PEERS),
        timing("packed-peer", 180, "Compiled transformers on packed rows", PEERS),
    ]


def choose(steps: Sequence[Step], names: Sequence[str], gpus: int) -> list[Step]:
    """Return the steps that are named, and those of the named groups that suit this many GPUs."""
    return [s for s in steps if s.name in names or (s.group in names and s.gpus <= gpus)]
