"""Training steps of transformers' own model, for `polyshard parity` to compare with."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from polyshard.core.backend import Array, Tensor
from polyshard.core.base.kernels import AdamStep
from polyshard.core.nn.batch import Sample


def trace(
    folder: Path,
    paths: Sequence[str],
    frozen: Sequence[str],
    steps: Iterable[tuple[Sequence[Sample], AdamStep]],
    smoothing: float,
    max_norm: float,
    observe: Callable[[str, str, int, Array], None],
) -> Iterator[tuple[float, float, dict[str, Array]]]:
    """Each step's loss, gradient norm and gradients. Documents run one at a time, unpadded.

    `observe(what, path, sample's number, rows)` is told of the modules at `paths`.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder)
    has_encoder = config.is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    # Its default attention silently leaves out a cap on the scores.
    kernel = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    model, number = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation=kernel), 0

    def tell(what: str, path: str, x: Tensor) -> None:
        observe(what, path, number, x.detach()[0].numpy().copy())

    def watch(path: str, module: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        tell("output", path, output[0] if isinstance(output, tuple) else output)
        if inputs and inputs[0].requires_grad:
            inputs[0].register_hook(partial(tell, "input gradient", path))

    for path, module in model.named_modules():
        if path in paths:
            module.register_forward_hook(partial(watch, path))
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == m]} for m in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups)
    for samples, scalars in steps:
        total, count = 0.0, sum(sample.target_count for sample in samples)
        for sample in samples:
            number = sample.number
            for inputs, targets in _documents(sample):
                logits = model(**inputs, use_cache=False).logits[0]
                loss = torch.nn.functional.cross_entropy(
                    logits, targets, reduction="sum", label_smoothing=smoothing
                ) / max(count, 1)
                loss.backward()
                total += loss.item()
        grads = {
            k: p.grad.numpy().copy() for k, p in model.named_parameters() if p.grad is not None
        }
        norm = float(
            np.sqrt(sum(np.square(grad, dtype=np.float64).sum() for grad in grads.values()))
        )
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, torch.tensor(norm))
        for group, decay in zip(optimizer.param_groups, (scalars.weight_decay, 0), strict=True):
            group.update(lr=scalars.lr, betas=scalars.betas, eps=scalars.eps, weight_decay=decay)
        if count:
            optimizer.step()
        optimizer.zero_grad()
        yield total, norm, grads


def _documents(sample: Sample) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
    columns = sample.input_ids, sample.position_ids, sample.targets
    parts = (torch.tensor(column).split(sample.lengths) for column in columns)
    for ids, positions, targets in zip(*parts, strict=True):
        inputs = {"input_ids": ids[None], "position_ids": positions[None]}
        if sample.source is not None:
            source = torch.tensor(sample.source.input_ids)
            inputs = {"input_ids": source[None], "decoder_input_ids": ids[None]}
        yield inputs, targets
