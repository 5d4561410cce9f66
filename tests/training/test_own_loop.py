"""`polyshard.Trainer` in a user's loop takes the steps that transformers and the command take."""

from typing import ClassVar

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.plugins import Objective
from polyshard_conformance.checks import assert_close
from tests import loops, oracle, tuning
from tests.helpers import long, merge, shards
from tests.loops import KEYS, batch, own_rows, with_options

STEPS = 1, 2, 3


def figures_of(lines):
    return [[line["loss"], line["grad_norm"]] for line in lines]


def assert_trained_alike(results, expected):
    figures, _, weights = expected
    for found, _ in results:
        assert_close(found, figures)
    assert_close(merge(pieces for _, pieces in results), weights)


def _train(mesh, source, options, keys, batches):
    model = polyshard.load(source, with_options(mesh, **options))
    trainer = polyshard.Trainer(model, **KEYS | keys)
    lines = [trainer.step(**own_rows(mesh, inputs)) for inputs in batches]
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert not model.training
    return figures_of(lines), loops.weights(trainer)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("layout", "options", "keys"),
    [
        ("tp=1", {"zero": 3}, {"recompute": True}),
        ("dp=2", {"zero": 2}, {}),
        ("tp=2,dp=2", {"zero": 3, "sequence": True}, {"freeze": "model.layers.0"}),
        ("pp=2,cp=2", {"zero": 1}, {"schedule": "zero-bubble", "freeze": "model.layers.0"}),
    ],
)
def test_steps_equal_transformers(ranks, saved, layout, options, keys):
    source, batches = saved("llama-odd"), [batch(n) for n in STEPS]
    frozen = ["layers.0."] if "freeze" in keys else []
    expected = loops.reference(oracle.load(source), loops.mean_loss, batches, frozen)
    assert_trained_alike(ranks.run(layout, _train, source, options, keys, batches), expected)


def _train_on_hidden_states(mesh, source, options, keys, batches):
    model, ops = polyshard.load(source, with_options(mesh, **options)), mesh.backend
    trainer = polyshard.Trainer(model, **KEYS | keys)
    figures, grads, update = [], [], trainer.masters.update
    trainer.masters.update = lambda found, how: (grads.append(shards(found)), update(found, how))
    for inputs in batches:
        total = 0.0
        for row in own_rows(mesh, inputs)["input_ids"]:  # each adds to the gradients
            states = model(row[None], output_hidden_states=True).hidden_states
            loss = (ops.tanh(states[-1]) * states[1]).sum() * (mesh.dp.size / 4)
            loss.backward()
            total += float(ops.numpy(ops.detach(loss)).sum())
        figures.append([np.mean(mesh.dp.exchange(total)), trainer.step()["grad_norm"]])
    return (figures, loops.weights(trainer)), grads[0]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("layout", "options", "keys"),
    [
        ("tp=1", {}, {}),
        ("dp=2", {"zero": 1}, {"recompute": True}),
        ("pp=2,dp=2", {"zero": 2}, {}),
        ("tp=2,dp=2", {"zero": 3, "sequence": True}, {}),
        ("tp=2", {"sequence": True}, {}),
        ("pp=2,cp=2", {"zero": 3}, {"recompute": True}),
    ],
)
def test_a_loss_on_hidden_states_equals_transformers(ranks, saved, layout, options, keys):
    def loss_of(model, inputs):
        states = model(inputs["input_ids"], output_hidden_states=True).hidden_states
        return (states[-1].tanh() * states[1]).sum() / 4

    source, batches = saved("llama-odd"), [batch(n, rows=4) for n in STEPS]
    expected = loops.reference(oracle.load(source), loss_of, batches)
    results = ranks.run(layout, _train_on_hidden_states, source, options, keys, batches)
    assert_trained_alike([run for run, _ in results], expected)
    largest = max(np.abs(grad).max() for grad in expected[1].values())
    found = {name: x / largest for name, x in merge(grads for _, grads in results).items()}
    assert_close(found, {name: x / largest for name, x in expected[1].items()})


class WeightedWithZLoss(Objective):
    token_columns: ClassVar = {"weights": None}

    def loss(self, head, hidden, batch):
        losses = head.token_losses(hidden, batch) * head.at_targets("weights", batch)
        return head.ops.sum(losses + 0.01 * head.log_sum_exp(hidden, batch) ** 2, 0).reshape([])


@pytest.mark.one_backend
@pytest.mark.parametrize("layout", ["tp=1", "tp=2,cp=2"])
def test_an_objective_gets_the_weights_of_its_labels(ranks, saved, layout):
    def loss_of(model, inputs):
        losses, logits = loops.token_losses(model, inputs)
        counts = inputs["labels"][:, 1:] != -100
        each = losses * inputs["weights"][:, 1:] + 0.01 * logits.logsumexp(-1) ** 2
        return each[counts].mean()

    source = saved("llama-odd")
    batches = [batch(n) | {"weights": np.random.default_rng(n).random((5, 9))} for n in STEPS]
    expected = loops.reference(oracle.load(source), loss_of, batches)
    keys = {"objective": WeightedWithZLoss}
    results = ranks.run(layout, _train, source, {"sequence": True}, keys, batches)
    assert_trained_alike(results, expected)


class OnHiddenStates(Objective):
    def loss(self, head, hidden, batch):
        rows = head.ops.tensor((batch.targets != -100)[:, None].astype(np.float32), hidden)
        return (head.ops.tanh(hidden) * rows).sum()


@pytest.mark.one_backend
@pytest.mark.parametrize("layout", ["tp=2,pp=2"])
def test_an_objective_on_hidden_states_equals_transformers(ranks, saved, layout):
    def loss_of(model, inputs):
        states = model.model(inputs["input_ids"], attention_mask=inputs["attention_mask"])[0]
        return states[:, :-1].tanh().sum(-1)[inputs["labels"][:, 1:] != -100].mean()

    source, batches = saved("llama-odd"), [batch(n) for n in STEPS]
    expected = loops.reference(oracle.load(source), loss_of, batches)
    keys = {"objective": OnHiddenStates}
    results = ranks.run(layout, _train, source, {"sequence": True}, keys, batches)
    assert_trained_alike(results, expected)


class ZLossOfOneShard(Objective):
    def loss(self, head, hidden, batch):
        ops = head.ops
        z = ops.log(ops.sum(ops.exp(ops.matmul(hidden, head.weight, tb=True)), 1))
        return head.cross_entropy(hidden, batch) + 1e-4 * (z * z).sum()


def _step_with_one_shards_z_loss(mesh, source):
    message = r"differs between tensor-parallel.*head\.log_sum_exp"
    with pytest.raises(InputError, match=message):  # in the command
        tuning.ours(mesh, source, train={"objective": ZLossOfOneShard}, steps=1)
    spec = polyshard.GPT2Spec(vocab_size=32, n_layer=2, n_embd=16, n_head=2)
    trainer = polyshard.Trainer(polyshard.build(spec, mesh), objective=ZLossOfOneShard)
    before = loops.weights(trainer)
    with pytest.raises(InputError, match=message):
        trainer.step(**batch(1))
    return before, loops.weights(trainer)


@pytest.mark.one_backend
@pytest.mark.layouts("tp=2,pp=2")
def test_a_loss_from_one_ranks_shard_is_refused_before_any_update(ranks, saved, layout):
    results = ranks.run(layout, _step_with_one_shards_z_loss, saved("llama-odd"))
    before, after = zip(*results, strict=True)
    assert_close(merge(after), merge(before), 0)


def _train_a_classifier(mesh, source, options, keys, batches):
    trainer = polyshard.Trainer(
        polyshard.load(source, with_options(mesh, **options)), **KEYS | keys
    )
    lines = []
    for inputs in batches:
        if "margin" in inputs:  # a replica takes both rows of its pairs
            mine = np.arange(3)[mesh.dp.rank :: mesh.dp.size]
            rows = np.concatenate([mine, mine + 3])
            inputs = {name: x[mine if name == "margin" else rows] for name, x in inputs.items()}
        else:
            inputs = own_rows(mesh, inputs)
        lines.append(trainer.step(**inputs))
    return figures_of(lines), loops.weights(trainer)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("layout", "options", "keys"),
    [("pp=2,dp=2", {"zero": 3}, {}), ("cp=2,dp=2", {"zero": 1}, {"objective": "reward"})],
)
def test_a_classifier_and_a_reward_model_equal_transformers(
    ranks, saved, tmp_path, layout, options, keys
):
    import torch
    from transformers import AutoModelForSequenceClassification

    def loss_of(model, inputs):
        scores = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        if not keys:
            return torch.nn.functional.cross_entropy(scores, inputs["labels"])
        chosen, rejected = scores[:, 0].chunk(2)
        return -torch.nn.functional.logsigmoid(chosen - rejected - inputs["margin"]).mean()

    torch.manual_seed(0)
    fields = {"num_labels": 1 if keys else 3, "pad_token_id": 0}
    model = AutoModelForSequenceClassification.from_pretrained(saved("llama-odd"), **fields)
    model.save_pretrained(tmp_path)
    batches = []
    for number in STEPS:
        ids, mask, _ = batch(number, rows=6).values()
        more = {"margin": np.array([0, 0.5, 1])} if keys else {"labels": ids[:, 0] % 3}
        batches.append({"input_ids": ids * mask, "attention_mask": mask} | more)
    expected = loops.reference(model.double(), loss_of, batches)
    results = ranks.run(layout, _train_a_classifier, tmp_path, options, keys, batches)
    assert_trained_alike(results, expected)


def _padded(rows, fill):
    width = max(map(len, rows))
    return np.array([np.pad(x, (0, width - len(x)), constant_values=fill) for x in rows])


def collated(mesh, number, has_source):
    """Lay out this replica's share of the pairs that the oracle trains on, as TRL's collator."""
    pairs = tuning.examples(number, has_source, True)[mesh.dp.rank :: mesh.dp.size]
    documents = [sides[side] for side in (0, 1) for _, sides in pairs]
    ids = [source for source, _ in pairs] * 2 if has_source else [x for x, _ in documents]
    inputs = {"input_ids": _padded(ids, 0), "attention_mask": _padded([x * 0 + 1 for x in ids], 0)}
    targets = _padded([targets for _, targets in documents], -100)
    if has_source:
        return inputs | {"labels": targets}
    return inputs | {"completion_mask": np.roll(targets != -100, 1, 1).astype(np.int64)}


def _train_on_pairs(mesh, source, options, keys, folder):
    """Another trainer takes the last step, from a model that is no longer the reference."""
    lines = []
    for numbers in (1, 2), (3,):
        model = polyshard.load(folder if lines else source, with_options(mesh, **options))
        trainer = polyshard.Trainer(model, **tuning.TRAIN | keys)
        if lines:
            trainer.restore(folder)
        has_source = model.spec.model_type == "t5"
        lines += [trainer.step(**collated(mesh, number, has_source)) for number in numbers]
        trainer.save(folder)
    wanted = ("loss", "grad_norm", "reward")
    figures = [{key: x for key, x in line.items() if key.startswith(wanted)} for line in lines]
    for each in figures:
        del each["loss_scale"]
    return figures, shards(p for p in trainer.masters.weights if p.trainable)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("layout", "options", "name"),
    [
        ("dp=2", {"zero": 3}, "llama-odd"),
        ("tp=2,pp=2", {"sequence": True}, "an adapter"),
        long("pp=2", {}, "t5-odd"),
    ],
)
def test_dpo_keeps_its_reference_through_a_checkpoint(
    ranks, saved, tmp_path, layout, options, name
):
    source, keys = tmp_path / "adapter", {"objective": "dpo", "weight_decay": 0.1}
    if name == "an adapter":  # that has trained, so that its base is not the reference
        base, fields = tuning.ADAPTERS["llama"]
        tuning.save_adapter(saved(base), source, **fields)
    else:
        source = saved(name)
    results = ranks.run(layout, _train_on_pairs, source, options, keys, tmp_path / "loop")
    tuning.assert_same_run(results, *tuning.theirs(source, keys))


def tiny(mesh=None, **options):
    spec = polyshard.GPT2Spec(vocab_size=32, n_layer=3, n_embd=16, n_head=2)
    return polyshard.build(spec, mesh or polyshard.init("torch", device="cpu", **options))


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({}, [1, 1, 1]),
        ({"warmup_steps": 2}, [0.5, 1, 1]),
        ({"steps": 4, "lr_schedule": "linear"}, [1, 0.75, 0.5]),
        ({"steps": 3}, [1, 0.75, 0.25]),
    ],
)
def test_the_rate_decays_only_over_a_given_number_of_steps(keys, rates):
    trainer = polyshard.Trainer(tiny(), lr=0.01, **keys)
    assert_close([trainer.step(**batch(n))["lr"] * 100 for n in STEPS], rates)
    if keys.get("steps") == 3:
        with pytest.raises(InputError, match="all 3 steps have been taken"):
            trainer.step(**batch(4))
    elif "steps" not in keys:
        trainer.steps_done = 10**6
        assert trainer.step(**batch(4))["lr"] == 0.01


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"save_every": 5}, "save_every is a key of `polyshard train`.*trainer.save"),
        ({"batch_size": 5}, "a step takes the rows that you give it"),
        ({"lr_schedule": "cosine"}, "needs the number of steps; give steps too"),
        ({"learning_rate": 0.1}, "unknown key 'learning_rate'; use lr"),
        ({"zero": 3}, "give it to polyshard.init"),
        ({"dpo_beta": 0.3}, "dpo_beta has no effect"),
        ({"schedule": "interleaved"}, "unknown schedule"),
        ({"freeze": "nothing"}, "matches no weight"),
        ({"balance_loss": 0.1}, "has no experts"),
        ({"objective": "classify"}, "needs a prediction for each document"),
    ],
)
def test_a_setting_that_would_not_act_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        polyshard.Trainer(tiny(), **keys)


IDS = batch(1)["input_ids"]


@pytest.mark.parametrize(
    ("keys", "inputs", "message"),
    [
        ({}, {}, "neither inputs nor gradients"),
        ({}, {"input_ids": IDS}, "needs labels"),
        ({}, {"input_ids": IDS, "lables": IDS}, "needs labels; is 'lables' meant"),
        ({}, batch(1) | {"weights": IDS}, "takes no weights"),
        ({"objective": WeightedWithZLoss}, batch(1), "needs weights"),
        ({"objective": "dpo"}, batch(1), "the chosen rows and then as many rejected"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(keys, inputs, message):
    trainer = polyshard.Trainer(tiny(), **keys)
    with pytest.raises(InputError, match=message):
        trainer.step(**inputs)
    assert trainer.steps_done == 0


@pytest.mark.parametrize("zero", [0, 3])
def test_gradients_are_never_mixed_into_a_step_with_inputs(zero):
    model, twin = tiny(zero=zero), tiny(zero=zero)
    trainer = polyshard.Trainer(model)
    model(**batch(2)).loss.backward()
    with pytest.raises(InputError, match=r"holds gradients.*trainer\.zero_grad"):
        trainer.step(**batch(1))
    trainer.zero_grad()
    assert figures_of([trainer.step(**batch(1))]) == figures_of(
        [polyshard.Trainer(twin).step(**batch(1))]
    )


def test_a_users_changes_to_the_parameters_are_followed_or_refused():
    import torch

    model = tiny()
    table = model.transformer.wpe.weight.requires_grad_(False)
    before, trainer = table.clone(), polyshard.Trainer(model, precision="bf16")
    trainer.step(**batch(1))
    assert torch.equal(model.transformer.wpe.weight, before.bfloat16())
    model.transformer.wpe.weight.requires_grad_(True)
    with pytest.raises(InputError, match=r"wpe.weight was added, replaced, frozen or unfrozen"):
        trainer.step(**batch(1))
    model.value = torch.nn.Linear(16, 1)
    with pytest.raises(InputError, match=r"no place for the added parameter value\.weight"):
        polyshard.Trainer(model)

    model = tiny(zero=3)
    model.transformer.h[0].requires_grad_(False)  # whose tensors are also the third layer's
    with pytest.raises(InputError, match=r"take turns in one tensor.*freeze="):
        polyshard.Trainer(model)


def _train_in_bf16(mesh, source, zero):
    """Return the command's masters, and those of loops that came by the same weights otherwise."""
    mesh, keys = (
        with_options(mesh, zero=zero),
        tuning.TRAIN | {"precision": "bf16", "weight_decay": 0.1},
    )
    _, by_command = tuning.ours(mesh, source, {"zero": zero}, train=keys)
    loaded = polyshard.load(source, mesh)
    whole = polyshard.gather_state_dict(loaded)
    first = polyshard.Trainer(loaded, **keys)
    later = polyshard.Trainer(polyshard.build(loaded.spec, mesh), **keys)
    polyshard.load_state_dict(later.model, whole)
    for trainer in (first, later):
        for number in STEPS:
            rows = [sides[0] for _, sides in tuning.examples(number, False, False)]
            ids, targets = _padded([x for x, _ in rows], 0), _padded([x for _, x in rows], -100)
            inputs = {"input_ids": ids, "attention_mask": ids > 0, "labels": np.roll(targets, 1, 1)}
            trainer.step(**own_rows(mesh, inputs))
    return by_command, loops.weights(first), loops.weights(later)


@pytest.mark.parametrize(("layout", "zero"), [("tp=1", 0), ("dp=2", 1), ("dp=2", 3)])
def test_mixed_precision_has_the_commands_master_weights(torch_ranks, saved, layout, zero):
    results = torch_ranks.run(layout, _train_in_bf16, saved("llama-odd"), zero)
    by_command, *by_loops = map(merge, zip(*results, strict=True))
    for found in by_loops:
        assert_close(found, by_command, 0)


def test_two_trainers_of_one_model_share_its_master_weights():
    model = tiny()
    first, second = (polyshard.Trainer(model, lr=1e-2, precision="bf16") for _ in range(2))
    losses = [each.step(**batch(1))["loss"] for each in [second] * 8 + [first] * 2]
    assert losses[-1] < losses[6] < losses[0] - 0.3


@pytest.mark.parametrize("zero", [0, 3])
def test_a_later_trainer_trains_what_an_earlier_one_froze(backend, zero):
    def first_step(earlier):
        model = tiny(polyshard.init(backend, device="cpu", zero=zero))
        for keys in earlier:
            polyshard.Trainer(model, **keys)
        return polyshard.Trainer(model).step(**batch(1))["grad_norm"]

    assert first_step([{"freeze": ["*.h.1", "*.wte"]}]) == first_step([])


def test_a_recomputed_call_keeps_its_mode_and_its_autocast():
    import torch

    def norm(recompute):
        model = tiny()
        trainer = polyshard.Trainer(model, recompute=recompute)
        with torch.autocast("cpu"):
            loss = model(**batch(1)).loss
        model.eval()
        loss.backward()
        assert not any(module.training for module in model.modules())
        return trainer.step()["grad_norm"]

    assert_close(norm(True), norm(False))


def test_a_weight_that_is_edited_in_place_reaches_its_master(tmp_path):
    model = tiny()
    trainer = polyshard.Trainer(model, precision="bf16", lr=0.0)
    expected = merge([loops.weights(trainer)])
    model.transformer.wte.weight.data[3] = 0.5
    expected["transformer.wte.weight"][3] = 0.5
    trainer.step(**batch(1))
    assert_close(merge([loops.weights(trainer)]), expected, 0)
    polyshard.save(model, tmp_path)
    assert_close(merge([shards(polyshard.load(tmp_path, model.mesh).declared())]), expected, 0)
    assert_close(merge([loops.weights(polyshard.Trainer(model, precision="fp32"))]), expected, 0)
