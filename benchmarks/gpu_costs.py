"""The launches, copies and traffic that training and decoding would cost a GPU. Needs no GPU.

Exits with 1 if a figure is over its limit.
"""

import argparse
import json
import sys
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
import without_gpu
from work import LLAMA_1B, packed_positions

import polyshard
from polyshard.core.attention.call import Call, Sequences
from polyshard.core.batch.sample import Sample, shift, within_documents
from polyshard.core.pipeline.executor import Executor
from polyshard.generation.decoding import Generation, stream
from polyshard.models.build import build_empty
from polyshard.training.config import TrainConfig
from polyshard.training.trainer import Trainer

COLUMNS = ("launches", "blocking copies", "other copies", "attention calls", "bytes")
LAYERS = LLAMA_1B["num_hidden_layers"]
MICRO_BATCH = {"blocking copies": 0, "other copies": 1, "attention calls": LAYERS, "bytes": 53e9}
DECODING = {"blocking copies": 1, "attention calls": LAYERS}
LIMITS = {
    "a dense micro-batch": MICRO_BATCH,
    "a packed micro-batch": MICRO_BATCH,
    "the rest of a step": {"launches": 100, "blocking copies": 2},
    "a token, greedy": DECODING,
    "a token, top-p": DECODING,
    "a GPT-2 step": {"blocking copies": 2, "launches": 1500},
}
# One layer's query heads, KV heads, head width and type, and whether its values are its keys.
PREFILLS = {
    "LLaMA in bf16": (32, 8, 64, torch.bfloat16, False),
    "LLaMA in fp32": (32, 8, 64, torch.float32, False),
    "DeepSeek-V3 in bf16": (128, 1, 576, torch.bfloat16, True),
}


def model_of(spec, kernels):
    return build_empty(spec, replace(without_gpu.mesh(kernels=kernels), precision="bf16"))


def step(trainer, positions):
    """Return the costs of a step's micro-batches, those of the rest, and traffic by operator."""
    ids = np.ones(positions.shape[1], np.int64)
    inside = Counter()
    run = Executor.run
    samples = [
        Sample.from_positions(i, ids, at, within_documents(shift(ids), at))
        for i, at in enumerate(positions)
    ]

    def counted(executor, schedule):
        before = costs.counts.copy()
        run(executor, schedule)
        inside.update(costs.counts - before)

    with without_gpu.Costs() as costs, mock.patch.object(Executor, "run", counted):
        trainer.take_step(1, samples)
    return inside, costs.counts - inside, costs.traffic


def token(model, **sampling):
    """Return the costs of decoding the third token of 8 prompts of unequal lengths."""
    prompts = [np.ones(20 + 9 * i, np.int64) for i in range(8)]
    tokens = stream(model, prompts, Generation(max_new_tokens=4, end_tokens=[], **sampling))
    for count in (16, 8):
        with without_gpu.Costs() as costs:
            for _ in range(count):
                next(tokens)
    return costs.counts


def prefill(kernels, heads, kv_heads, width, dtype, is_latent):
    """Return the bytes that a layer's attention copies, and the bytes that its cache holds.

    The call is for the last chunk of 8 prompts of 8,192 tokens.
    """
    sequences = Sequences((512,) * 8, (8192,) * 8)
    q = torch.empty(8 * 512, heads, width, dtype=dtype, device="meta")
    cache = [q.new_empty(8 * 8192, kv_heads, width) for _ in range(1 if is_latent else 2)]
    attend = without_gpu.mesh(kernels=kernels).attend
    with without_gpu.Costs() as costs, torch.no_grad():
        attend(Call(q, cache[0], cache[-1], sequences, 1.0))
    return {"copied": costs.counts["written"], "held": sum(x.nbytes for x in cache)}


def measure(kernels):
    model = model_of(polyshard.LlamaSpec(**LLAMA_1B), kernels)
    rows = {}
    trainer = Trainer.of_run(model, TrainConfig(micro_batch_size=4))
    for name, four in (("packed", packed_positions(4, 2048)), ("dense", [np.arange(2048)] * 4)):
        # The second micro-batch costs more, since it adds to the first one's gradients.
        _, one, two = (step(trainer, np.concatenate([four] * count)) for count in (1, 1, 2))
        rows[f"a {name} micro-batch"] = two[0] - one[0]
        rows["the rest of a step"] = two[1]
    rows |= {"a token, greedy": token(model), "a token, top-p": token(model, top_p=0.9)}
    gpt2 = Trainer.of_run(model_of(polyshard.GPT2Spec(), kernels), TrainConfig(micro_batch_size=4))
    inside, rest, _ = step(gpt2, np.array([np.arange(1024)] * 4))
    rows["a GPT-2 step"] = inside + rest
    rows |= {name: prefill(kernels, *layer) for name, layer in PREFILLS.items()}
    return rows, two[2] - one[2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    rows, traffic = measure(options.kernels)
    if options.json:
        print(json.dumps(rows))
    else:
        line = ("{:<22}" + "{:>17}" * len(COLUMNS)).format
        print(line(f"torch {torch.__version__}", *COLUMNS[:-1], "traffic"))
        for name in LIMITS:
            *counts, nbytes = (rows[name][column] for column in COLUMNS)
            print(line(name, *counts, f"{nbytes / 1e9:.1f} GB"))
        largest = (f"{name} {nbytes / 1e9:.1f}" for name, nbytes in traffic.most_common(12))
        print(f"GB of a dense micro-batch: {', '.join(largest)}")
        for name in PREFILLS:
            copied, held = (rows[name][column] / 1e9 for column in ("copied", "held"))
            print(
                f"prefill, {name}: a layer copies {copied:.2f} GB, and its cache is {held:.2f} GB"
            )
    over = [
        f"{name} has {rows[name][column]:g} {column}, and the limit is {limit:g}"
        for name, limits in LIMITS.items()
        for column, limit in limits.items()
        if rows[name][column] > limit
    ]
    over += [
        f"prefill of {name} copies more than its cache holds"
        for name in PREFILLS
        if rows[name]["copied"] > rows[name]["held"]
    ]
    sys.exit("\n".join(over) or None)


if __name__ == "__main__":
    main()
