"""One of `make gpu`'s timings of training or decoding, in bf16.

The script adds lines of JSON to FOLDER/figures.jsonl, each as soon as it has the figures.
"""

import argparse
import faulthandler
import gc
import json
import math
import signal
import statistics
import time
from dataclasses import replace
from pathlib import Path

import gpu_decoding
import gpu_post_training
import gpu_qlora
import ours
import torch
from work import LLAMA_1B, LLAMA_8B, QWEN3_MOE, Work, llama, qwen3_5

from polyshard.core.batch.batch import Batch
from polyshard.core.batch.step import Step

MICRO_BATCH_SIZE, WARMUP, ROUNDS = 4, 2, 3
LORA = "LoRA on Llama 3 8B (NeMo Automodel publishes 12,473 tokens/s on an H100)"
DECODING = {"decoding 1 prompt": 1} | {f"decoding {n} prompts": n for n in (8, 32, 128)}
HYBRID, HYBRID_DECODING = "Qwen3.5", "Qwen3.5, decoding 32 prompts"
GRPO, DISTILL = "GRPO (sampled tokens)", "distillation"
QLORA, QLORA_8B = "QLoRA", "QLoRA on Llama 3 8B, planned for 12 GiB"
TIMINGS = {  # each one's works and sides
    "training": [("dense", "polyshard")],
    "peer": [("dense", "transformers-compiled")],
    "compile-speed": [("dense", "polyshard-compiled")],
    "decoding": [
        *((work, side) for work in DECODING for side in ("polyshard", "polyshard-uncaptured")),
        ("decoding 32 prompts", "polyshard-top-p"),
        ("decoding 1 prompt", "transformers"),
        ("decoding 32 prompts", "transformers"),
    ],
    "grpo": [(GRPO, "polyshard")],
    "distill": [(DISTILL, "polyshard")],
    "experts": [("experts", "polyshard")],
    "muon": [("dense", "polyshard-muon")],
    "lora": [(LORA, "polyshard")],
    "qlora-memory": [(QLORA_8B, "polyshard")],
    "qlora-speed": [(QLORA, side) for side in gpu_qlora.sides()],
    "packed": [("packed", "polyshard")],
    "hybrid": [
        (HYBRID, "polyshard"),
        (HYBRID_DECODING, "polyshard"),
        (HYBRID_DECODING, "polyshard-uncaptured"),
    ],
    "eager-peer": [("dense", "transformers"), ("packed", "transformers")],
    "packed-peer": [("packed", "transformers-compiled")],
}


def works(folder, device, is_toy):
    dense = Work(
        LLAMA_1B, (2048,) * 32, folder=str(folder / "model"), device=device, precision="bf16"
    )
    lora = replace(dense, model=LLAMA_8B, lengths=(4096,) * 8, has_lora=True)
    experts = replace(dense, model=QWEN3_MOE)
    hybrid = replace(dense, model=qwen3_5(1024), folder=str(folder / "hybrid"))
    if is_toy:
        dense = replace(dense, model=llama(32, 48, 1, 2, 1, 101), lengths=(32,) * 8)
        lora = replace(dense, has_lora=True)
        few = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        experts = replace(dense, model=dense.model | few)
        small = qwen3_5(64) | dense.model | {"num_hidden_layers": 4, "head_dim": 16}
        hybrid = replace(hybrid, model=small, lengths=dense.lengths)
    decoding = replace(dense, new_tokens=6 if is_toy else 64)
    prompts, new_tokens = ((8,) * 4, 6) if is_toy else ((128,) * 16, 256)
    return {
        "dense": dense,
        GRPO: replace(dense, lengths=prompts, samples=8, new_tokens=new_tokens),
        DISTILL: dense,
        "packed": replace(dense, is_packed=True),
        "experts": experts,
        LORA: lora,
        QLORA: replace(dense, has_lora=True, in_nf4=True),
        QLORA_8B: replace(lora, lengths=dense.lengths[:4], in_nf4=True),
        HYBRID: hybrid,
        HYBRID_DECODING: replace(hybrid, lengths=(16,) * 32, new_tokens=decoding.new_tokens),
        **{name: replace(decoding, lengths=(16,) * n) for name, n in DECODING.items()},
    }


def save_weights(work):
    """Save the weights that the sides share, unless an earlier step has."""
    if Path(work.folder).exists():
        return
    import transformers  # which takes seconds, and which most timings do without

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**{"model_type": "llama"} | work.model)
    with torch.device(work.device):
        model = transformers.AutoModelForCausalLM.from_config(config)
    partial = Path(f"{work.folder}.partial")
    model.bfloat16().save_pretrained(partial)
    partial.rename(work.folder)


def draws_weights(name, work, side):
    """Return whether any weights will do, since no other side must get the same losses."""
    if work.has_lora:
        return name != QLORA
    return "num_experts" in work.model or side == "polyshard-muon"


def make_step(name, work, side):
    if name == QLORA:
        return gpu_qlora.make_step(work, side, MICRO_BATCH_SIZE)
    if name == QLORA_8B:
        plan = gpu_qlora.plan(work)
        settings = {"micro_batch_size": plan.micro_batch_size, "recompute": plan.recompute}
        return ours.train_random(work, **settings)
    if work.has_lora:
        return ours.train_random(work, lora_dropout=0.1, micro_batch_size=2)
    if draws_weights(name, work, side):
        optimizer = "muon" if side == "polyshard-muon" else "adamw"
        return ours.train_random(work, optimizer=optimizer, micro_batch_size=MICRO_BATCH_SIZE)
    module = ours
    if side.startswith("transformers"):
        import torch_peers as module
    if work.new_tokens:
        return module.generate(work)
    return module.train(work, micro_batch_size=MICRO_BATCH_SIZE, compile=side.endswith("compiled"))


def time_rounds(step, count):
    """Return each round's result and seconds. Every side waits for the device as it returns."""
    results, seconds = [], []
    for number in range(1, count + 1):
        start = time.perf_counter()
        results.append(step(number))
        seconds.append(time.perf_counter() - start)
        print(f"round {number} took {seconds[-1]:.2f} s", flush=True)
    return results, seconds


def time_decoding(step, work):
    continuations, seconds = time_rounds(step, 1 + ROUNDS)
    assert {len(ids) for answers in continuations for ids in answers} == {work.new_tokens}
    return {"tokens_per_s": work.new_tokens * len(work.lengths) / statistics.median(seconds[1:])}


def time_training(step, work):
    losses, seconds = time_rounds(step, WARMUP + ROUNDS)
    assert all(map(math.isfinite, losses)), losses
    spec = ours.spec_of(work)
    passes = 2 if work.has_lora else 3  # frozen weights have no gradient
    rates = [
        2 * passes * spec.multiply_adds(Batch.of(ours.samples(work, spec, number), Step())) / taken
        for number, taken in enumerate(seconds[WARMUP:], WARMUP + 1)
    ]
    figures = {"tokens_per_s": work.tokens / statistics.median(seconds[WARMUP:])}
    figures["flops_per_s"] = statistics.median(rates)
    return figures | {"losses": losses}


def time_post_training(step):
    """Return the rate of the tokens that have a loss, over whole steps."""
    metrics, seconds = time_rounds(step, WARMUP + ROUNDS)
    assert all(each.grad_norm > 0 for each in metrics), metrics
    rates = [each.targets / taken for each, taken in zip(metrics, seconds, strict=True)]
    return {"tokens_per_s": statistics.median(rates[WARMUP:])}


def slowest_kernels(step, on_gpu):
    """Return the name, calls and milliseconds of each kernel of a step, the slowest first."""
    kind = "CUDA" if on_gpu else "CPU"
    with torch.profiler.profile(
        activities=[getattr(torch.profiler.ProfilerActivity, kind)]
    ) as profile:
        step(WARMUP + ROUNDS + 1)
    events = (e for e in profile.key_averages() if e.device_type.name == kind)
    field = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    return sorted(((e.key, e.count, getattr(e, field) / 1e3) for e in events), key=lambda e: -e[2])


def measure(name, work, side):
    """Yield the speed and then the profile, so that a time-out in the second spares the first."""
    on_gpu = work.device == "cuda"
    if not draws_weights(name, work, side):
        save_weights(work)
    if side.startswith("transformers"):
        gpu_decoding.load.cache_clear()  # or our model would count in their peak
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    if name in (GRPO, DISTILL):
        figures = time_post_training(step := gpu_post_training.make_step(work))
    elif work.new_tokens and side.startswith("polyshard"):
        figures = gpu_decoding.measure(work, side)
    else:
        step = make_step(name, work, side)
        figures = time_decoding(step, work) if work.new_tokens else time_training(step, work)
    if draws_weights(name, work, side):
        del figures["losses"]
    if name == QLORA_8B:
        figures["planned_memory"] = gpu_qlora.plan(work).memory.peak
    yield figures | {"peak_memory": torch.cuda.max_memory_allocated() if on_gpu else 0}
    if side.startswith("polyshard") and name not in (*DECODING, HYBRID_DECODING):
        yield {"profile": slowest_kernels(step, on_gpu)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timing", choices=TIMINGS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    faulthandler.register(signal.SIGUSR2, chain=True)  # `make gpu` sends it when time is up
    known = works(options.folder, options.device, options.toy)
    for name, side in TIMINGS[options.timing]:
        print(f"{name}, {side}", flush=True)
        for figures in measure(name, known[name], side):
            with (options.folder / "figures.jsonl").open("a") as file:
                print(json.dumps({"work": name, "side": side} | figures), file=file)


if __name__ == "__main__":
    main()
