"""LoRA as PEFT does it, and DPO and Muon written out in fp64, with nothing of Polyshard's."""

import copy
import functools
import re

import numpy as np

from polyshard.core.batch.sample import Sample, shift
from polyshard.training.config import RunConfig
from polyshard.training.run import Run
from polyshard_conformance.checks import assert_close
from tests import oracle
from tests.helpers import merge, shards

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
    return oracle.our_name(re.sub(r"lora_embedding_([AB])", r"lora_\1.weight", name))


def as_ours(model):
    """By our name for it, each parameter that trains, and what views a tensor in our layout."""
    found = {}
    for name, p in ((name, p) for name, p in model.named_parameters() if p.requires_grad):
        holder = model.get_submodule(name.partition(".lora_")[0]) if ".lora_" in name else None
        count, view = getattr(holder, "num_experts", 1), lambda x: x
        if count > 1:
            name = re.sub(r"experts(\.base_layer)*", f"experts.{holder.parameter_name}", name)
            view = functools.partial(_unstacked, count, "lora_A" in name)
        found[our_name(name)] = p, view
    return found


def _unstacked(count, is_a, x):
    return x.view(count, -1, x.shape[1]) if is_a else x.view(len(x), -1, count).permute(2, 0, 1)


def _matrices(name, x):
    """Views of those that Muon takes one by one."""
    if x.ndim == 2:
        return [x]
    is_fused = "gate_up_proj" in name and "lora_A" not in name
    return [part for expert in x for part in expert.chunk(2 if is_fused else 1)]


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
        Sample.from_positions(
            *joined(i, [ids for ids, _ in documents]),
            np.concatenate([targets for _, targets in documents]),
            None
            if source is None
            else Sample.from_positions(*joined(i, [source] * len(documents)), None),
        )
        for i, (source, documents) in enumerate(rows)
    ]


def config_of(source, parallel=(), lora=None, **train):
    sections = {"model": {"from": str(source)}, "parallel": dict(parallel), "train": TRAIN | train}
    return RunConfig.parse(sections | {"out": "-", "data": {"path": "-"}, "lora": lora})


def ours(mesh, source, options=(), lora=None, train=(), steps=3):
    """On a rank: each step's metrics, and its shards of the weights that trained."""
    run = Run.without_data(
        config_of(
            source, mesh.layout.degrees | {"ep": mesh.ep.size} | dict(options), lora, **dict(train)
        )
    )
    trainer, pairs = run.trainer(mesh), run.config.train.has_pairs
    batches = [as_samples(examples(i + 1, run.spec.has_encoder, pairs)) for i in range(steps)]
    for samples in batches if pairs else ():
        trainer.reference.compute(trainer.reference.missing(samples))
    metrics = [trainer.step(number, samples) for number, samples in enumerate(batches, 1)]
    figures = [{"loss": m.loss, "grad_norm": m.grad_norm} | m.reported for m in metrics]
    moves = run.config.train.balance_bias_rate > 0
    changed = (
        p for p in trainer.masters.weights if p.trainable or (moves and p.sharding.is_buffer)
    )
    return figures, shards(changed)


def theirs(source, train=(), steps=3, model=None):
    """What `ours` should give."""
    import torch

    config, model = config_of(source, **dict(train)).train, model or oracle.load(source)
    views = {name: pair for name, pair in as_ours(model).items() if "correction_bias" not in name}
    trained = {name: p for name, (p, _) in views.items()}
    is_muon = config.optimizer == "muon"
    momenta = {k: torch.zeros_like(p) for k, p in trained.items() if is_muon and is_muons(k, p)}
    others = [p for name, p in trained.items() if name not in momenta]
    groups = [{"params": [p for p in others if p.ndim > 1]}]
    groups += [{"params": [p for p in others if p.ndim == 1], "weight_decay": 0.0}]
    adamw = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, config.weight_decay)
    start, figures, routers = copy.deepcopy(model), [], Routers(model)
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
        balance, load = routers.balance()
        (loss + config.balance_loss * balance).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), config.clip_norm)
        figures.append({"loss": loss.item(), "grad_norm": norm.item()} | load)
        figures[-1] |= {f"reward_{name}": x.mean().item() for name, x in reported.items()}
        adamw.step()
        for name, momentum in momenta.items():
            p, view = views[name]
            each = (_matrices(name, view(x)) for x in (p.data, p.grad, momentum))
            for weight, grad, its in zip(*each, strict=True):
                update = torch.tensor(muon_update(grad.numpy(), its.numpy()))
                weight.mul_(1 - config.lr * config.weight_decay).sub_(config.lr * update)
        model.zero_grad()
        routers.end_step(config.balance_bias_rate)
    weights = {name: view(p.detach()) for name, (p, view) in views.items()}
    if config.balance_bias_rate:
        biases = oracle.selection_biases(model).items()
        weights |= {our_name(name): x for name, x in biases if "original_module" not in name}
    return figures, {name: x.numpy() for name, x in weights.items()}


def assert_same_run(results, figures, weights):
    """`results` has what `ours` gave on each rank, and the rest is what `theirs` gave."""
    found, pieces = zip(*results, strict=True)
    assert all(each == found[0] for each in found)
    for step, expected in zip(found[0], figures, strict=True):
        assert_close(step, expected)
    assert_close(merge(pieces), weights)


class Routers:
    """The balancing loss, from what transformers' routers return for one document at a time."""

    def __init__(self, model):
        self.is_sigmoid, self.calls = model.config.model_type == "deepseek_v3", {}
        for name, module in model.named_modules():
            if type(module).__name__.endswith("Router") and "original_module" not in name:
                module.register_forward_hook(self._note)

    def _note(self, router, inputs, outputs):
        (chosen,) = (x for x in outputs if not x.is_floating_point())
        logits = max((x for x in outputs if x is not chosen), key=lambda x: x.shape[1]).double()
        scores = logits.sigmoid() if self.is_sigmoid else logits.exp()
        counts = chosen.flatten().bincount(minlength=logits.shape[1])
        self.calls.setdefault(router, []).append((counts, scores / scores.sum(1, keepdim=True)))

    def balance(self):
        if not (calls := [call for each in self.calls.values() for call in each]):
            return 0, {}
        terms = [len(n) * (n.double() / n.sum()) @ probs.mean(0) for n, probs in calls]
        loads = np.array([sum(n for n, _ in each).numpy() for each in self.calls.values()])
        return (loss := sum(terms) / len(terms)), {
            "balance_loss": loss.item(),
            "expert_load": np.mean([load.max() / load.mean() for load in loads]),
            "idle_experts": np.mean(loads == 0),
        }

    def end_step(self, rate):
        for router, each in self.calls.items():
            load = sum(counts for counts, _ in each).double()
            for bias in oracle.selection_biases(router).values():
                bias += rate * (load.mean() - load).sign()
        self.calls = {}


def is_muons(name, parameter):
    return parameter.ndim >= 2 and bool(re.search(r"\.\d+\.", name)) and "relative_" not in name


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
