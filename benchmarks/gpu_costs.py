"""The launches, copies and traffic that training and decoding would cost a GPU. Needs no GPU.

Exits with 1 if a figure is over its limit.
"""

import argparse
import itertools
import json
import operator
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from functools import partial, reduce
from unittest import mock

import gpu_post_training
import numpy as np
import torch
import without_gpu
from work import LLAMA_1B, Work, llama, packed_positions

import polyshard
from polyshard.core.attention.call import Call, Sequences
from polyshard.core.batch.sample import Sample, shift, within_documents
from polyshard.core.pipeline.executor import Executor
from polyshard.generation.decoding import stream
from polyshard.generation.settings import Generation
from polyshard.models.build import build_empty
from polyshard.training.config import TrainConfig
from polyshard.training.trainer import Trainer

COLUMNS = (
    "launches",
    "kernels in graphs",
    "blocking copies",
    "other copies",
    "attention calls",
    "bytes",
)
LAYERS = LLAMA_1B["num_hidden_layers"]
MICRO_BATCH = {"blocking copies": 0, "other copies": 1, "attention calls": LAYERS, "bytes": 53e9}
DECODING = {"launches": 1, "blocking copies": 1, "other copies": 1, "attention calls": LAYERS}
SAMPLINGS = {
    "a token, greedy": {},
    "a token, sampled": {"temperature": 1.0, "logprobs": True},
    "a token, top-p": {"top_p": 0.9},
    "a token, every option": {
        "top_k": 50, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.2, "logprobs": True,
    },
}  # fmt: skip
LIMITS = {
    "a dense micro-batch": MICRO_BATCH,
    "a packed micro-batch": MICRO_BATCH,
    "the rest of a step": {"launches": 100, "blocking copies": 2},
    **dict.fromkeys(SAMPLINGS, DECODING),
    "a GPT-2 step": {"blocking copies": 2, "launches": 1500},
}
# A small model's micro-batch, with the passes of GRPO's reference and sampler or of a teacher.
POST_TRAINING = "GRPO's micro-batch", "distill's micro-batch"
LIMITS |= {name: {"blocking copies": 0} for name in POST_TRAINING}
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
    """Return the highest costs of any decoding step but the first, which is captured.

    There are 24 such steps, for 8 prompts of unequal lengths.
    """
    prompts = [np.arange(20 + 9 * i) for i in range(8)]
    tokens = stream(model, prompts, Generation(max_new_tokens=26, end_tokens=[], **sampling))
    with without_gpu.Costs() as costs:
        totals = [costs.counts.copy() for i, _ in enumerate(tokens) if i % len(prompts) == 0]
    return reduce(
        operator.or_, (after - before for before, after in itertools.pairwise(totals[1:]))
    )


def prefill(kernels, heads, kv_heads, width, dtype, is_latent):
    """Return the bytes that a layer's attention copies, and the bytes of its keys and values.

    The call is for the last chunk of 8 prompts of 8,192 tokens.
    """
    sequences = Sequences((512,) * 8, (8192,) * 8)
    q = torch.empty(8 * 512, heads, width, dtype=dtype, device="meta")
    cache = [q.new_empty(8 * 8192, kv_heads, width) for _ in range(1 if is_latent else 2)]
    attend = without_gpu.mesh(kernels=kernels).attend
    with without_gpu.Costs() as costs, torch.no_grad():
        attend(Call(q, cache[0], cache[-1], sequences, 1.0))
    return {"copied": costs.counts["written"], "held": sum(x.nbytes for x in cache)}


def post_training(kernels, folder):
    """Return the costs that one more micro-batch adds to a step of GRPO, and of distillation."""
    sizes = llama(128, 256, 1, 2, 1, 5003)
    polyshard.save(
        polyshard.build(polyshard.LlamaSpec(**sizes), polyshard.init("torch", device="cpu")), folder
    )
    work = Work(sizes, (), samples=8, new_tokens=10, folder=folder)
    settings = {"precision": "bf16", "micro_batch_size": 1}
    makers = (
        partial(gpu_post_training.grpo, kl_coef=0.1, num_iterations=2, **settings),
        partial(gpu_post_training.distill, distill_beta=0.5, **settings),
    )

    def costs_of(make, rows):
        model = model_of(polyshard.LlamaSpec(**sizes | {"eos_token_id": 2}), kernels)
        with without_gpu.Costs() as costs:
            take_step = make(model, replace(work, lengths=(80,) * rows))
            before = costs.counts.copy()
            take_step(1)
        return costs.counts - before

    added = (costs_of(make, 3) - costs_of(make, 2) for make in makers)
    return dict(zip(POST_TRAINING, added, strict=True))


def measure(kernels):
    model = model_of(polyshard.LlamaSpec(**LLAMA_1B), kernels)
    rows = {}
    trainer = Trainer.of_run(model, TrainConfig(micro_batch_size=4))
    for name, four in (("packed", packed_positions(4, 2048)), ("dense", [np.arange(2048)] * 4)):
        # The second micro-batch costs more, since it adds to the first one's gradients.
        _, one, two = (step(trainer, np.concatenate([four] * count)) for count in (1, 1, 2))
        rows[f"a {name} micro-batch"] = two[0] - one[0]
        rows["the rest of a step"] = two[1]
    rows |= {name: token(model, **sampling) for name, sampling in SAMPLINGS.items()}
    gpt2 = Trainer.of_run(model_of(polyshard.GPT2Spec(), kernels), TrainConfig(micro_batch_size=4))
    inside, rest, _ = step(gpt2, np.array([np.arange(1024)] * 4))
    rows["a GPT-2 step"] = inside + rest
    rows |= {name: prefill(kernels, *layer) for name, layer in PREFILLS.items()}
    with tempfile.TemporaryDirectory() as folder:
        rows |= post_training(kernels, f"{folder}/teacher")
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
        line = ("{:<22}" + "{:>19}" * len(COLUMNS)).format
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
    over += [f"{name} launches no graph" for name in SAMPLINGS if not rows[name]["graph launches"]]
    over += [
        f"prefill of {name} copies more than its cache holds"
        for name in PREFILLS
        if rows[name]["copied"] > rows[name]["held"]
    ]
    sys.exit("\n".join(over) or None)


if __name__ == "__main__":
    main()
