"""One side of `make gpu`'s training benchmark: a LLaMA of Llama-3.2-1B's shape, in bf16.

It adds a line of JSON to FOLDER/figures.jsonl for dense rows, and then one for packed rows.
Polyshard adds a third, for LoRA on Llama 3 8B's shape as NeMo Automodel's benchmark sets it up.
"""

import argparse
import gc
import json
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import ours
import torch
import torch_peers
import transformers
from work import LLAMA_1B, LLAMA_8B, Work, llama

import polyshard
from polyshard.core.nn.batch import Batch, Step

MICRO_BATCH_SIZE, WARMUP, ROUNDS = 4, 2, 3
LORA_ROWS = "LoRA on Llama 3 8B (NeMo Automodel publishes 12,473 tokens/s on an H100)"
SIDES = {
    "polyshard": ours.train,
    "transformers": torch_peers.train,
    "transformers-compiled": partial(torch_peers.train, compile=True),
}


def save_weights(work):
    torch.manual_seed(0)
    with torch.device(work.device):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**work.model))
    model.bfloat16().save_pretrained(work.folder)


def measure(side, work, rounds):
    on_gpu, spec = work.device == "cuda", polyshard.LlamaSpec(**work.model)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    if work.has_lora:
        step = ours.random_lora(work, dropout=0.1, micro_batch_size=2)
    else:
        step = SIDES[side](work, micro_batch_size=MICRO_BATCH_SIZE)
    losses, rates = [], []
    for number in range(1, rounds + 1):
        passes = 2 if work.has_lora else 3  # frozen weights have no gradient
        flops = 2 * passes * spec.multiply_adds(Batch(ours.samples(work, spec, number), Step()))
        start = time.perf_counter()
        losses.append(step(number))  # both sides wait for the update before they return
        seconds = time.perf_counter() - start
        rates.append((work.tokens / seconds, flops / seconds))
    tokens, flops = (statistics.median(each[-ROUNDS:]) for each in zip(*rates, strict=True))
    figures = {"tokens_per_s": tokens, "flops_per_s": flops, "losses": losses}
    figures["peak_memory"] = torch.cuda.max_memory_allocated() if on_gpu else 0
    if side == "polyshard":
        with torch.profiler.profile() as profile:
            step(rounds + 1)
        figures["profile"] = dearest(profile, on_gpu)
    return figures


def dearest(profile, on_gpu):
    """The name, number of calls and milliseconds of each kernel, the dearest first."""
    events = (e for e in profile.key_averages() if (e.device_type.name == "CUDA") == on_gpu)
    field = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    return sorted(((e.key, e.count, getattr(e, field) / 1e3) for e in events), key=lambda e: -e[2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["prepare", *SIDES])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    toy = llama(32, 48, 1, 2, 1, 101), (32,) * 8
    shape, folder = toy if options.toy else (LLAMA_1B, (2048,) * 32), options.folder / "model"
    dense = Work(*shape, folder=str(folder), device=options.device, precision="bf16")
    if options.side == "prepare":
        save_weights(dense)
    works = {"dense": dense, "packed": replace(dense, is_packed=True)}
    if options.side == "polyshard":
        model, lengths = toy if options.toy else (LLAMA_8B, (4096,) * 8)
        works[LORA_ROWS] = replace(dense, model=model, lengths=lengths, has_lora=True)
    for rows, work in works.items():
        if options.side == "prepare":  # this fills the compiler's cache while the checks run
            measure("transformers-compiled", work, 1)
        else:
            figures = measure(options.side, work, WARMUP + ROUNDS)
            with (options.folder / "figures.jsonl").open("a") as file:
                print(json.dumps({"side": options.side, "rows": rows} | figures), file=file)
        gc.collect()


if __name__ == "__main__":
    main()
