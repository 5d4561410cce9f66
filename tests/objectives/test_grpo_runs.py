"""A GRPO run's folder, its validation, and its resuming on other frameworks and layouts."""

import json
from pathlib import Path

import numpy as np
import pytest

from polyshard.core.errors import RunError
from polyshard.training import loop
from polyshard.training.config_file import read_values
from polyshard.training.start import prepare
from polyshard_conformance.checks import assert_close
from tests import runs
from tests.helpers import ONEFLOW_OR_TORCH, cli, column, refusal
from tests.objectives import reinforcing

CONFIG = """
device = "cpu"
out = "run"
model.from = "./base"
data.path = "prompts.jsonl"
[train]
objective = "grpo"
rewards = ["rewards.py:near", "rewards.py:long"]
num_generations = 3
max_completion_length = 7
steps = 6
batch_size = 3
lr = 1e-2
eps = 1e-4
"""
WITH_STATE = "train.num_iterations=2", "train.kl_coef=0.2", "train.clip_range=[0.05,0.1]"
VALIDATED = "data.validation=prompts.jsonl", "train.eval_every=1"


@pytest.fixture(autouse=True)
def task(project):
    reinforcing.write_model("base")
    reinforcing.write_task(project)
    Path("run.toml").write_text(CONFIG)


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_same_run(out, expected):
    timed = "tokens_per_s", "flops_per_s", "peak_memory"
    for ours, theirs in zip(
        *(lines_of(f"{x}/metrics.jsonl") for x in (out, expected)), strict=True
    ):
        assert_close(
            *({k: x for k, x in line.items() if k not in timed} for line in (ours, theirs))
        )
    assert lines_of(f"{out}/completions.jsonl") == lines_of(f"{expected}/completions.jsonl")
    assert_close(runs.stored(out), runs.stored(expected))


@pytest.mark.slow
def test_a_relay_between_and_within_iterations_is_the_unbroken_run(project):
    settings = *WITH_STATE, *VALIDATED, "train.steps=8"
    runs.train(*settings, "out=unbroken")
    expected = reinforcing.scored(project)
    runs.train(*settings, "train.stop_after=1")
    for leg in (
        "--backend=paddle --dp=2 parallel.zero=3 train.stop_after=3",
        f"--backend={ONEFLOW_OR_TORCH} --pp=2 train.micro_batch_size=2 train.stop_after=6",
    ):
        done = cli("train", "run.toml", *settings, *leg.split())
        assert done.returncode == 0, done.stderr
    runs.train(*settings)
    assert_same_run("run", "unbroken")
    # No completion was scored again. Two replicas that have one prompt score it in either order.
    found = reinforcing.scored(project)
    assert {k: sorted(x) for k, x in found.items()} == {k: sorted(x) for k, x in expected.items()}


def test_a_kill_leaves_no_completions_of_steps_that_are_taken_again():
    def fail(line):
        if line["step"] == 3:
            raise ZeroDivisionError

    runs.train("out=unbroken")
    with pytest.raises(ZeroDivisionError):
        loop.train(prepare(read_values(Path("run.toml"), ["train.save_every=1"])), fail)
    assert lines_of("run/completions.jsonl")[-1]["step"] == 3
    runs.train()
    assert_same_run("run", "unbroken")


def test_the_folder_has_some_completions_with_their_rewards():
    runs.train("train.steps=2", "train.batch_size=2", "train.reward_weights=[1.0,0.5]")
    records = lines_of("run/completions.jsonl")
    assert [record["step"] for record in records] == [1] * 6 + [2] * 6
    for record in records:
        line = int(record["row"].rpartition(" ")[2])
        assert record["prompt"] == reinforcing.PROMPTS[line - 1]
        if record["prompt"] != "no opinion:":
            near, long = record["rewards"].values()
            assert long == len(record["completion"]) / 4
            assert record["reward"] == pytest.approx(near + long / 2)
    rewards = [x["reward"] for x in records[:6] if x["reward"] is not None]
    assert column("run", "reward")[0] == pytest.approx(np.mean(rewards))


def test_the_best_checkpoint_has_the_highest_reward_and_validating_changes_no_step(capsys):
    runs.train(*VALIDATED, "train.lr=0.05")
    rewards = column("run", "val_reward")
    best = int(np.argmax(rewards)) + 1
    assert Path("run/best").resolve().name == f"step-{best:08}"
    assert f"step {best}, with validation reward {max(rewards):.4f}" in capsys.readouterr().out
    runs.train("train.lr=0.05", "out=plain")
    assert column("plain", "reward") == column("run", "reward")


def test_the_reward_rises():
    settings = 'train.rewards=["rewards.py:near"]', "train.num_generations=16", "train.steps=40"
    settings += "train.batch_size=5", "train.lr=0.03", "train.lr_schedule=constant"
    runs.train(*settings, "train.max_completion_length=1", "data.validation=prompts.jsonl")
    before = json.loads(Path("run/run.json").read_text())["initial_validation"]["val_reward"]
    assert before / 2 < column("run", "val_reward")[-1] <= 0


def test_every_validation_has_the_same_noise():
    runs.train(*VALIDATED, "train.lr=0", "train.steps=2")
    first, second = column("run", "val_reward")
    assert first == second


def test_an_epoch_has_as_many_more_steps_as_there_are_iterations():
    Path("run.toml").write_text(CONFIG.replace("steps = 6", "epochs = 1.2"))
    runs.train("train.num_iterations=3")
    assert [record["step"] for record in lines_of("run/completions.jsonl")][::6] == [1, 4]
    assert column("run", "step") == [1, 2, 3, 4, 5, 6]


def test_kept_completions_are_dropped_if_a_resumed_run_would_sample_others():
    runs.train(*WITH_STATE, "train.stop_after=1")
    runs.train(*WITH_STATE, "train.stop_after=2", "train.temperature=0.5")
    assert lines_of("run/completions.jsonl")[-1]["step"] == 2
    assert column("run", "clip_ratio/region_mean") == [0, 0]


def test_a_step_whose_completions_are_all_masked_changes_nothing():
    masked = "train.mask_truncated_completions=true", "model.eos_token_id=259", "train.steps=2"
    runs.train(*masked, "train.max_completion_length=1", "train.weight_decay=0.5", *WITH_STATE)
    assert column("run", "completions/clipped_ratio") == [1, 1]
    assert column("run", "grad_norm") == [0, 0]


def test_logits_that_overflow_leave_the_checkpoint_that_was_being_written():
    with pytest.raises(RunError, match="logits are not finite"):
        runs.train("train.lr=1e30", "train.save_every=1")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000001"]


def test_a_completion_may_not_cross_longropes_switch(capsys):
    config = json.loads(Path("base/config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "longrope", "original_max_position_embeddings": 20}
    config["rope_parameters"] |= {"short_factor": [1.0, 1.5], "long_factor": [3.0, 9.0]}
    Path("base/config.json").write_text(json.dumps(config))
    message = refusal(capsys, "train", "run.toml")
    assert "max_completion_length to 4 or less, or in a run set data.seq_len to 20" in message
    assert not Path("run").exists()
    for out, fix in {"short": "train.max_completion_length=4", "cut": "data.seq_len=20"}.items():
        runs.train(fix, "train.steps=2", f"out={out}")
        assert max(column(out, "sampling/sampling_logp_difference/max")) < 1e-5


def test_cispo_caps_no_fresh_sample_by_default():
    runs.train("train.steps=1")
    runs.train("train.steps=1", "train.loss_type=cispo", "out=cispo")
    assert_close(column("cispo", "grad_norm"), column("run", "grad_norm"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.rewards=[]", "rewards is empty"),
        ("train.reward_weights=[1.0]", "1 number(s) for 2 reward(s)"),
        ("train.num_generations=1", "num_generations"),
        ("train.temperature=0", "temperature"),
        ("train.loss_type=bnpo", "dapo"),
        ("train.loss_type=cispo train.clip_range=[0.2,0.28]", "ends with 0.28, which for cispo"),
        ("train.dpo_beta=0.3", "dpo_beta has no effect"),
    ],
)
def test_a_bad_setting_is_refused_before_any_work(capsys, setting, message):
    assert message in refusal(capsys, "train", "run.toml", *setting.split())
    assert not Path("run").exists()
