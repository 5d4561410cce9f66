"""Training steps of transformers' own model, for `polyshard parity` to compare with.

The adapter is PEFT's, and DPO and Muon are written out here, so that they share no code with ours.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.sample import Sample
from polyshard.lora.adapter import Adapter
from polyshard.tools.parity.oracle import experts


def trace(
    folder: Path,
    adapter: Adapter | None,
    factors: Mapping[str, Array],
    frozen: Collection[str],
    train: Any,
    steps: Sequence[Sequence[Sample]],
    layers: Sequence[str],
    norms: Sequence[str],
    observe: Callable[[str, str, Sample, Array], None],
) -> Iterator[tuple[float, float, dict[str, Array]]]:
    """Each step's loss, gradient norm and gradients. Documents run one at a time, unpadded.

    `folder` has the adapter's base, and `train` is the [train] section. `observe(what, path,
    sample, rows)` is told of the modules whose paths are in `layers` and `norms`.
    """
    model, named = _load(folder, adapter, factors)
    for name, p in named.items():
        p.requires_grad_(name not in frozen)
    with torch.no_grad():
        for name, values in factors.items():
            named[name].copy_(torch.tensor(values))
        starts = [
            [list(_losses(model, pair)) for pair in samples if train.objective == "dpo"]
            for samples in steps
        ]
    watcher, routers = _Watcher(model, [*layers, *norms]), experts.Routers(model, layers)
    optimizers = _optimizers(model, named, train, layers)
    for number, (samples, start) in enumerate(zip(steps, starts, strict=True), 1):
        total, documents = 0.0, sum(len(sample.lengths) for sample in samples)
        count = len(samples) if train.objective == "dpo" else sum(s.target_count for s in samples)
        for i, sample in enumerate(samples):
            losses = _losses(model, sample, getattr(train, "label_smoothing", 0))
            for loss in [_dpo(list(losses), start[i], train.dpo_beta)] if start else losses:
                total += (loss := loss / max(count, 1)).item()
                (loss + train.balance_loss * routers.take_loss(documents)).backward()
            for what, path, rows in watcher.take():
                observe(what, path, sample, rows)
            for path in routers.modules:
                rows = np.concatenate([x for at, x in routers.choices if at == path])
                observe("choices", path, sample, rows)
            routers.choices.clear()
        grads = {k: p.grad.numpy().copy() for k, p in named.items() if p.grad is not None}
        norm = float(
            np.sqrt(sum(np.square(grad, dtype=np.float64).sum() for grad in grads.values()))
        )
        if train.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(
                named.values(), train.clip_norm, torch.tensor(norm)
            )
        for optimizer in optimizers if count else ():
            for group in optimizer.param_groups:
                group["lr"] = train.learning_rate(number)
            optimizer.step()
        model.zero_grad()
        routers.end_step(train.balance_bias_rate if count else 0)
        yield total, norm, grads


def _load(
    folder: Path, adapter: Adapter | None, factors: Mapping[str, Array]
) -> tuple[Any, dict[str, Tensor]]:
    """The model, and its parameters by our names for them."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder)
    has_encoder = config.is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    # Its default attention silently leaves out a cap on the scores.
    kernel = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation=kernel)
    targets = list(adapter.ranks) if adapter else []
    by_peft = targets
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        by_peft = [target for target in targets if not experts.BEYOND_PEFT.search(target)]
        model.set_experts_implementation("eager")  # its default takes only some widths
    if adapter and by_peft:
        peft = import_module("peft")
        lora = peft.LoraConfig(
            target_modules=by_peft,
            rank_pattern=dict(adapter.ranks),
            alpha_pattern=dict(adapter.alphas),
            use_rslora=adapter.rslora,
        )
        with warnings.catch_warnings():  # it finds out for itself which matrices are transposed
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            peft.inject_adapter_in_model(lora, model)
    named = {_our_name(name): p for name, p in model.named_parameters()}
    for target in sorted(set(targets) - set(by_peft)):
        assert adapter is not None
        named |= experts.adapt(model, target, adapter.scale(target), factors)
    return model, named


def _our_name(name: str) -> str:
    name = re.sub(r"\.(default|base_layer)\b", "", name)
    name = re.sub(r"\.experts\.\w+_proj$", r"\g<0>.weight", name)
    return re.sub(r"lora_embedding_([AB])$", r"lora_\1.weight", name)


def _losses(model: Any, sample: Sample, smoothing: float = 0) -> Iterator[Tensor]:
    """The sum of each document's cross-entropies, in fp64."""
    columns, source = (sample.input_ids, sample.position_ids, sample.targets), sample.source
    parts = (torch.tensor(column).split(sample.lengths) for column in columns)
    sources = torch.tensor(source.input_ids).split(source.lengths) if source else ()
    for i, (ids, positions, targets) in enumerate(zip(*parts, strict=True)):
        inputs = {"input_ids": ids[None], "position_ids": positions[None]}
        if source:
            inputs = {"input_ids": sources[i][None], "decoder_input_ids": ids[None]}
        logits = model(**inputs, use_cache=False).logits[0]
        yield torch.nn.functional.cross_entropy(
            logits, targets, reduction="none", label_smoothing=smoothing
        ).sum(dtype=torch.float64)


def _dpo(losses: Sequence[Tensor], at_start: Sequence[Tensor], beta: float) -> Tensor:
    chosen, rejected = (beta * (then - now) for then, now in zip(at_start, losses, strict=True))
    return -torch.nn.functional.logsigmoid(chosen - rejected)


class _Watcher:
    """Collects the outputs and the input gradients of some modules, a document at a time."""

    def __init__(self, model: Any, paths: Collection[str]) -> None:
        self.seen: dict[tuple[str, str], dict[int, Array]] = {}
        for path, module in model.named_modules():
            if path in paths:
                module.register_forward_hook(partial(self._watch, path))

    def take(self) -> Iterator[tuple[str, str, Array]]:
        """In the documents' order, which a backward pass through two of them reverses."""
        seen, self.seen = self.seen, {}
        for (what, path), rows in seen.items():
            yield what, path, np.concatenate([rows[document] for document in sorted(rows)])

    def _watch(self, path: str, module: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        document = len(self.seen.get(("output", path), ()))
        self._keep("output", path, document, output[0] if isinstance(output, tuple) else output)
        if inputs and inputs[0].requires_grad:
            inputs[0].register_hook(partial(self._keep, "input gradient", path, document))

    def _keep(self, what: str, path: str, document: int, x: Tensor) -> None:
        self.seen.setdefault((what, path), {})[document] = x.detach()[0].numpy().copy()


def _optimizers(
    model: Any, named: Mapping[str, Tensor], train: Any, layers: Sequence[str]
) -> list[Any]:
    inside = tuple(f"{path}." for path in layers if train.optimizer == "muon")
    matrices = {
        p
        for path, module in model.named_modules()
        for p in module.parameters(recurse=False)
        # T5 keeps its table of position biases inside its first layer.
        if path.startswith(inside) and p.ndim >= 2 and not isinstance(module, torch.nn.Embedding)
    }
    others = [p for p in model.parameters() if p not in matrices]
    groups = [
        {"params": [p for p in others if p.ndim > 1], "weight_decay": train.weight_decay},
        {"params": [p for p in others if p.ndim < 2], "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(groups, betas=tuple(train.betas), eps=train.eps)
    names = [name for name, p in named.items() if p in matrices]
    group = {"params": [named[name] for name in names], "names": names}
    return [adamw, _Muon([group], {"weight_decay": train.weight_decay})]


class _Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` with "match_rms_adamw", but iterating in fp64 where that uses bf16."""

    def step(self) -> None:
        (group,) = self.param_groups
        for name, p in zip(group["names"], group["params"], strict=True):
            if p.grad is None:
                continue
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p)).lerp_(p.grad, 0.05)
            p.data.mul_(1 - group["lr"] * group["weight_decay"])
            both = (experts.matrices_of(name, x) for x in (p.data, p.grad.lerp(momentum, 0.95)))
            for weight, x in zip(*both, strict=True):
                weight.sub_(_orthogonalised(x), alpha=group["lr"] * 0.2 * max(x.shape) ** 0.5)


def _orthogonalised(x: Tensor) -> Tensor:
    is_tall = x.shape[0] > x.shape[1]
    x = (x.T if is_tall else x).double() / x.double().norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x.T if is_tall else x
