"""LoRA as PEFT does it, and DPO and Muon written out in fp64, with nothing of Polyshard's."""

import copy
import re

import numpy as np

from polyshard.core.nn.batch import Sample, shift
from polyshard.training.config import RunConfig
from polyshard.training.run import Run
from tests import oracle
from tests.helpers import shards

# See `test_parity.CONFIG` for the reason for this eps.
TRAIN = {"lr": 3e-3, "lr_schedule": "constant", "eps": 1e-5, "micro_batch_size": 2}
ADAPTERS = {  # a base, and the fields of PEFT's config
    "llama": (
        "llama-odd",
        {
            "target_modules": ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"],
            "rank_pattern": {"v_proj": 5, r"layers\.1\..*[qp]_proj": 1},
            "alpha_pattern": {"down_proj": 3},
            "modules_to_save": ["norm"],
        },
    ),
    "tables": (
        "llama-one-kv",
        {"target_modules": r".*(embed_tokens|lm_head|0.*[kv]_proj)", "use_rslora": True},
    ),
    "gpt2": (
        "gpt2",
        {"target_modules": "all-linear", "fan_in_fan_out": True, "modules_to_save": ["lm_head"]},
    ),
    "t5": ("t5-odd", {"target_modules": ["q", "k", "o", "wi_1", "wo"], "r": 5}),
}


def save_adapter(base, folder, resize=None, **fields):
    """A PEFT folder in which no tensor is at its initial value."""
    import peft
    import torch

    model = oracle.load(base, "float32")
    torch.manual_seed(0)
    if resize:
        model.resize_token_embeddings(resize)
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    model = peft.get_peft_model(model, peft.LoraConfig(**{"task_type": task, "r": 3} | fields))
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def our_name(name):
    name = re.sub(r"^base_model\.model\.|\.default|\.modules_to_save", "", name)
    return re.sub(r"lora_embedding_([AB])", r"lora_\1.weight", name)


def examples(number, has_source, pairs):
    """A step's rows, each a source and one or two (ids, labels). Their counts and lengths vary."""
    rng, rows = np.random.default_rng(number), []
    for _ in range((2, 5, 3)[number % 3]):
        prompt, source = (rng.integers(4, 32, rng.integers(2, 7)) for _ in range(2))
        answers = [rng.integers(4, 32, rng.integers(1, 6)) for _ in range(1 + pairs)]
        if has_source:
            rows.append((source, [(np.append(0, x[:-1]), x) for x in answers]))
        else:
            labels = [np.append(np.full(len(prompt), -100), x) for x in answers]
            ids = [np.append(prompt, x) for x in answers]
            rows.append((None, list(zip(ids, map(shift, labels), strict=True))))
    return rows


def as_samples(rows):
    def joined(number, documents):
        positions = np.concatenate([np.arange(len(ids)) for ids in documents])
        return number, np.concatenate(documents), positions

    return [
        Sample(
            *joined(i, [ids for ids, _ in documents]),
            np.concatenate([targets for _, targets in documents]),
            None if source is None else Sample(*joined(i, [source] * len(documents)), None),
        )
        for i, (source, documents) in enumerate(rows)
    ]


def config_of(source, parallel=(), lora=None, **train):
    sections = {"model": {"from": str(source)}, "parallel": dict(parallel), "train": TRAIN | train}
    return RunConfig.parse(sections | {"out": "-", "data": {"path": "-"}, "lora": lora})


def ours(mesh, source, options=(), lora=None, train=(), steps=3):
    """On a rank: each step's metrics, and its shards of the weights that trained."""
    run = Run.without_data(
        config_of(source, mesh.layout.degrees | dict(options), lora, **dict(train))
    )
    trainer, pairs = run.trainer(mesh), run.config.train.has_pairs
    batches = [as_samples(examples(i + 1, run.spec.has_encoder, pairs)) for i in range(steps)]
    for samples in batches if pairs else ():
        trainer.reference.compute(trainer.reference.missing(samples))
    metrics = [trainer.step(number, samples) for number, samples in enumerate(batches, 1)]
    figures = [{"loss": m.loss, "grad_norm": m.grad_norm} | m.reported for m in metrics]
    return figures, shards(p for p in trainer.masters.weights if p.trainable)


def theirs(source, train=(), steps=3, model=None):
    """What `ours` should give."""
    import torch

    config, model = config_of(source, **dict(train)).train, model or oracle.load(source)
    trained = {our_name(name): p for name, p in model.named_parameters() if p.requires_grad}
    matrices = [
        p for name, p in trained.items() if config.optimizer == "muon" and is_muons(name, p)
    ]
    others = [p for p in trained.values() if not any(p is matrix for matrix in matrices)]
    groups = [{"params": [p for p in others if p.ndim > 1]}]
    groups += [{"params": [p for p in others if p.ndim == 1], "weight_decay": 0.0}]
    adamw = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, config.weight_decay)
    start, momenta, figures = copy.deepcopy(model), [torch.zeros_like(p) for p in matrices], []
    for number in range(1, steps + 1):
        rows = examples(number, model.config.is_encoder_decoder, config.has_pairs)
        sums, reported = _log_probabilities(model, rows), {}
        if config.has_pairs:
            chosen, rejected = (
                config.dpo_beta * (sums - _log_probabilities(start, rows).detach())
            ).T
            loss = -torch.nn.functional.logsigmoid(chosen - rejected).mean()
            reported = {"chosen": chosen, "rejected": rejected, "margin": chosen - rejected}
            reported["accuracy"] = (chosen > rejected).double()
        else:
            loss = -sums.sum() / sum((targets != -100).sum() for _, ((_, targets),) in rows)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), config.clip_norm)
        figures.append({"loss": loss.item(), "grad_norm": norm.item()})
        figures[-1] |= {f"reward_{name}": x.mean().item() for name, x in reported.items()}
        adamw.step()
        for p, momentum in zip(matrices, momenta, strict=True):
            update = muon_update(p.grad.numpy(), momentum.numpy())
            p.data = p.data * (1 - config.lr * config.weight_decay) - config.lr * torch.tensor(
                update
            )
        model.zero_grad()
    return figures, {name: p.detach().numpy() for name, p in trained.items()}


def is_muons(name, parameter):
    return parameter.ndim == 2 and bool(re.search(r"\.\d+\.", name)) and "relative_" not in name


def muon_update(gradient, momentum):
    """The iterations act on the singular values alone, so this applies them to those."""
    momentum += 0.05 * (gradient - momentum)
    left, values, right = np.linalg.svd(0.05 * gradient + 0.95 * momentum, full_matrices=False)
    values /= max(np.linalg.norm(values), 1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return 0.2 * max(gradient.shape) ** 0.5 * (left * values) @ right


def _log_probabilities(model, rows):
    """[rows, answers]."""
    import torch

    def of(source, ids, targets):
        inputs = {"input_ids": ids[None]}
        if source is not None:
            inputs = {"input_ids": source[None], "decoder_input_ids": ids[None]}
        logits = oracle.call(model, **inputs).logits[0].double()
        return -torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum")

    return torch.stack([torch.stack([of(source, *x) for x in each]) for source, each in rows])
