"""Short runs with LoRA, DPO and Muon: ours, and the oracle's on a PEFT or transformers model.

The oracle imports PyTorch, so it is imported inside the functions, and ranks start quickly.
"""

import numpy as np

from polyshard.core.batch.sample import Sample, shift
from polyshard.data.row_kinds import Rows
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec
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
    """Save a PEFT adapter in which no tensor is at its initial value, and return its model."""
    import peft
    import torch

    model = oracle.load(base, "float32")
    torch.manual_seed(0)
    if resize:
        # By default the new rows are all alike, and a run refuses a frozen head with such rows.
        model.resize_token_embeddings(resize, mean_resizing=False)
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    model = peft.get_peft_model(model, peft.LoraConfig(**{"task_type": task, "r": 3} | fields))
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def our_name(name):
    from polyshard.tools.parity.oracle import weights

    return weights.our_name(name)


def examples(number, has_source, pairs):
    """Make a step's rows, each a source and one or two (ids, targets). Counts and lengths vary."""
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


def _samples_of_steps(objective, has_source, steps):
    pairs = objective.rows is Rows.PAIRS
    return [as_samples(examples(number, has_source, pairs)) for number in range(1, steps + 1)]


def ours(mesh, source, options=(), lora=None, train=(), steps=3):
    """Train on a rank. Return each step's metrics, and its shards of the weights that trained."""
    parallel = mesh.layout.degrees | {"ep": mesh.ep.size} | dict(options)
    run = Run.without_data(config_of(source, parallel, lora, **dict(train)))
    batches = _samples_of_steps(run.objective, isinstance(run.spec, EncoderDecoderSpec), steps)
    trainer = run.trainer(mesh, upcoming=batches)
    metrics = [trainer.take_step(number, samples) for number, samples in enumerate(batches, 1)]
    figures = [{"loss": m.loss, "grad_norm": m.grad_norm} | m.reported for m in metrics]
    moves = run.config.train.balance_bias_rate > 0
    changed = (
        p for p in trainer.masters.weights if p.trainable or (moves and p.sharding.is_buffer)
    )
    return figures, shards(changed)


def theirs(source, train=(), steps=3, model=None):
    """Return what `ours` should give, from the oracle in fp64. PEFT reads a stored adapter."""
    from polyshard.tools.parity.oracle import training
    from polyshard.tools.parity.oracle.weights import weights_of

    config = config_of(source, **dict(train)).train
    model = model or oracle.load(source)
    objective = config.make_objective()
    batches = _samples_of_steps(objective, model.config.is_encoder_decoder, steps)
    figures, seen = [], []
    for step in training.train(
        model, config, batches, learning_rate=lambda number: config.lr, on_sample=seen.append
    ):
        _, balance = _balance([routing for sample in seen for routing in sample.routings])
        rewards = _rewards(seen, config.dpo_beta) if config.objective == "dpo" else {}
        figures.append({"loss": step.loss, "grad_norm": step.grad_norm} | balance | rewards)
        seen.clear()

    weights = {
        name: weight.values()
        for name, weight in weights_of(model).items()
        if weight.parameter.requires_grad and "correction_bias" not in name
    }
    if config.balance_bias_rate:
        for name, bias in oracle.selection_biases(model).items():
            if "original_module" not in name:
                weights[our_name(name)] = bias.numpy()
    return figures, weights


def _rewards(pairs, beta):
    """Return DPO's metrics, from the oracle's results for a step's samples."""
    gains = [[x.of_targets().sum().item() - x.at_start for x in pair.documents] for pair in pairs]
    chosen, rejected = beta * np.array(gains).T
    return {
        "reward_chosen": chosen.mean(),
        "reward_rejected": rejected.mean(),
        "reward_margin": (chosen - rejected).mean(),
        # Before any update the two are tied, up to fp64's rounding in two attention kernels.
        "reward_accuracy": (chosen > rejected + 1e-12).mean(),
    }


def _balance(routings):
    """Return the load-balancing loss of a step's routings, and the metrics of its loads."""
    from polyshard.tools.parity.oracle.experts import loads_of

    if not routings:
        return 0, {}
    loss = sum(routing.balance_loss for routing in routings) / len(routings)
    loads = np.array([load.numpy() for load in loads_of(routings).values()])
    return loss, {
        "balance_loss": loss.item(),
        "expert_load": np.mean(loads.max(1) / loads.mean(1)),
        "idle_experts": np.mean(loads == 0),
    }


def assert_same_run(results, figures, weights):
    """Compare the `results` of `ours` on each rank with the figures and weights of `theirs`."""
    found, pieces = zip(*results, strict=True)
    assert all(each == found[0] for each in found)
    for step, expected in zip(found[0], figures, strict=True):
        assert_close(step, expected)
    assert_close(merge(pieces), weights)


class Routers:
    """The oracle's load-balancing loss, for a test that calls the model itself."""

    def __init__(self, model):
        from polyshard.tools.parity.oracle import experts

        self.routers = experts.Routers(model)

    def balance(self):
        """Return the loss and the metrics of the documents since the last call."""
        return _balance(self.routers.take())
