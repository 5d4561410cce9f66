"""A training step against transformers (SDPA, fused AdamW), on the same weights and threads.

The two take turns, so that both meet the same load on the machine. Reports the median ratio.
"""

import argparse
import statistics
import tempfile
import time

import numpy as np
import torch
import transformers

import polyshard
from polyshard.core.batch import Sample, shift
from polyshard.training.config import TrainConfig
from polyshard.training.trainer import Trainer

MODEL = {
    "vocab_size": 16384,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
BATCH, LENGTH, WARMUP = 4, 512, 2
HALF_PADDING = (512, 288, 160, 64)  # real tokens in each row
CONFIG = TrainConfig(lr_schedule="constant", micro_batch_size=BATCH)


def ours(folder, mesh):
    model = polyshard.load(folder, mesh)
    model.train()
    trainer = Trainer(model, CONFIG)

    def step(number, ids, mask):
        rows = [row[real] for row, real in zip(ids, mask, strict=True)]
        samples = [Sample(i, row, np.arange(len(row)), shift(row)) for i, row in enumerate(rows)]
        return trainer.step(number, samples).loss

    return step


def theirs(folder, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="sdpa")
    model.to(device).train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    settings = CONFIG.lr, CONFIG.betas, CONFIG.eps, CONFIG.weight_decay
    optimizer = torch.optim.AdamW(groups, *settings, fused=True)

    def step(number, ids, mask):
        labels = torch.tensor(np.where(mask, ids, -100), device=device)
        mask = None if mask.all() else torch.tensor(mask, device=device)
        ids = torch.tensor(ids, device=device)
        loss = model(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CONFIG.clip_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--padding", action="store_true", help="make half of the batch padding")
    parser.add_argument("--mkl", action="store_true", help="keep our matmuls on MKL, as on Intel")
    options = parser.parse_args()
    torch.backends.mkldnn.enabled = not options.mkl
    mask = (
        np.arange(LENGTH) < np.array(HALF_PADDING if options.padding else [LENGTH] * BATCH)[:, None]
    )

    mesh = polyshard.init(options.backend, device=options.device)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**MODEL)).save_pretrained(folder)
        steps = {"polyshard": ours(folder, mesh), "transformers": theirs(folder, mesh.device)}

    seconds = {name: [] for name in steps}
    for number in range(1, WARMUP + options.rounds + 1):
        ids = np.random.default_rng(number).integers(0, MODEL["vocab_size"], (BATCH, LENGTH))
        losses = []
        for name in sorted(steps, reverse=number % 2):
            start = time.perf_counter()
            losses.append(steps[name](number, ids, mask))
            if mesh.backend.on_gpu:
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
        np.testing.assert_allclose(*losses, rtol=1e-4, err_msg="the two did different work")

    print(
        f"{options.backend} on {mesh.device}, {torch.get_num_threads()} threads, "
        f"{mask.sum()} real tokens a step"
    )
    for name, times in seconds.items():
        print(f"{name:<13}{mask.sum() / statistics.median(times[WARMUP:]):8,.0f} tokens/s")
    ratios = np.divide(seconds["transformers"], seconds["polyshard"])[WARMUP:]
    print(f"median ratio {np.median(ratios):.2f}x (from {ratios.min():.2f} to {ratios.max():.2f})")


if __name__ == "__main__":
    main()
