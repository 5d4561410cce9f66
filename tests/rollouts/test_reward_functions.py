"""Reward functions get what TRL gives them, and one that fails ends the run without a loss."""

import asyncio
import functools
import json
import math
import os
import shlex
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError, RunError, StepFailed
from polyshard.launch.failure import Stopped
from polyshard.training.config import RunConfig, TrainConfig
from polyshard.training.run import Run
from tests import chats
from tests.helpers import cli_here, column, refusal
from tests.rollouts import calling_model
from tests.rollouts.scoring import ROWS, TRAIN, near, write_task


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return write_task(tmp_path_factory.mktemp("task"))


@pytest.fixture
def train(task, backend, tmp_path, monkeypatch):
    """Return a function that trains in a new working directory, with those rewards and keys."""
    monkeypatch.chdir(tmp_path)

    def train(rewards, out="run", parallel=(), data=(), **keys):
        config = task | {"train": TRAIN | {"rewards": rewards} | keys, "parallel": dict(parallel)}
        config["data"] = task["data"] | dict(data)
        return polyshard.train(config | {"out": out, "backend": backend})

    return train


def first_step(mesh, task, rewards):
    """Return the metrics of a run's first step, or the message with which it fails."""
    sections = {"train": TRAIN | {"rewards": rewards}, "parallel": mesh.layout.degrees}
    run = Run.read(RunConfig.parse(task | sections | {"out": "-"}))
    try:
        return run.trainer(mesh).take_step(1, run.dataset.in_order(0, len(ROWS))).as_line()
    except StepFailed as error:
        return str(error)


# What a function gets, and what it may return


@pytest.mark.one_backend
def test_a_function_gets_trls_keywords_for_one_group_and_may_change_them(train):
    seen = []

    def vandal(prompts, completion_ids, wanted, **others):
        completion_ids[0].append(7)
        assert len(completion_ids[1]) <= 5
        prompts.clear(), wanted.clear()
        return [0, 0, 0]

    def watcher(**keywords):
        seen.append(keywords)
        return near(**keywords)

    train([vandal, watcher])
    train(near, out="plain")

    assert column("run", "grad_norm") == column("plain", "grad_norm")
    assert [x["trainer_state"].global_step for x in seen] == [0] * 4 + [1] * 4 + [2] * 4
    assert seen[0].keys() == {"prompts", "completions", "completion_ids", "wanted"} | {
        *("trainer_state", "log_metric", "log_extra")
    }
    tokenizer = polyshard.load_tokenizer("run")
    for x in seen:
        assert x["prompts"] == [ROWS[x["wanted"][0] // 40]["prompt"]] * 3
        assert x["completions"] == list(map(tokenizer.decode, x["completion_ids"]))


def test_rewards_may_be_of_any_numeric_type(mesh, task):
    tensor = mesh.backend.tensor(np.array([1.0, 0.0, 2.0], np.float32))
    forms = [[1, 0, 2], (True, False, np.float16(2)), np.array([[1], [0], [2]]), tensor]
    forms += [list(tensor), [None, 0.5, 1.5]]
    line = first_step(mesh, task, [lambda form=form, **_: form for form in forms])
    names = ["lambda", *(f"lambda_{i}" for i in range(2, 7))]
    assert [line[f"rewards/{name}/mean"] for name in names] == [1.0] * 6


@pytest.mark.one_backend
def test_trls_own_rewards_work_unchanged(mesh, tmp_path):
    from trl import rewards

    task = write_task(tmp_path, [{"prompt": chats.turns(row["prompt"])} for row in ROWS])
    functions = [rewards.think_format_reward, rewards.get_soft_overlong_punishment(8, 4)]
    line = first_step(mesh, task, [*functions, rewards.get_repetition_penalty_reward(1)])
    assert line["completions/min_length"] == 5
    assert line["rewards/soft_overlong_punishment_reward/mean"] == -0.25
    assert line["rewards/think_format_reward/mean"] == 0
    assert -1 < line["rewards/repetition_penalty_reward/mean"] <= 0


@pytest.mark.one_backend
def test_what_a_function_logs_is_kept_beside_the_runs_own(train):
    keys = {"steps": 1, "kl_coef": 0.1, "data": {"validation_split": 0.25}, "batch_size": 3}
    usual = train(near, out="plain", **keys)

    def logger(log_metric, log_extra, wanted, **others):
        for name in (*usual, "mine"):
            log_metric(name, np.float32(-77))
        log_metric("mine", math.nan)
        log_extra(
            "odd",
            [
                {
                    1,
                },
                math.inf,
                np.arange(2),
            ],
        )
        log_extra("reward", wanted)
        return near(wanted=wanted, **others)

    logger.__name__ = "near"
    line = train(logger, **keys)

    assert line["mine"] == line["val_mine"] == line["logged/reward"] == -77
    assert [name for name in usual if line[name] == -77 or f"logged/{name}" not in line] == []
    records = list(map(json.loads, Path("run/completions.jsonl").read_text().splitlines()))
    assert [x["odd"] for x in records[:3]] == ["{1}", "Infinity", [0, 1]]
    assert records[0]["logged/reward"] == next(
        row["wanted"] for row in ROWS if row["prompt"] == records[0]["prompt"]
    )


class Judge:
    async def __call__(self, **keywords):
        await asyncio.sleep(0)
        return near(**keywords)


@pytest.mark.one_backend
@pytest.mark.slow
def test_callables_of_every_kind_reach_launched_ranks(train):
    shift = 2

    def closure(by=0, **keywords):
        return [x + shift + by for x in near(**keywords)]

    rewards = [Judge(), closure, functools.partial(closure, by=1), lambda **x: near(**x)]
    line = train(rewards, parallel={"dp": 2}, steps=1)

    first = train(near, out="plain", steps=1)["reward"]
    means = [line[f"rewards/{x}/mean"] for x in ("Judge", "closure", "closure_2", "lambda")]
    assert means == pytest.approx([first, first + 2, first + 3, first])
    recorded = json.loads(Path("run/run.json").read_text())["history"][0]["settings"]["train"]
    assert recorded["rewards"][:2] == [
        f"test_reward_functions.py:{x}" for x in ("Judge", "closure")
    ]


WITH_PROCESSES = """
import multiprocessing, os, time
from concurrent.futures import ProcessPoolExecutor

def terminated(completions, **others):
    process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
    process.start()
    process.terminate()
    process.join()
    return [process.exitcode] * len(completions)

def seven(text):
    return 7

def spawned(completions, **others):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(seven, completions))

def moved(completions, **others):
    os.chdir("elsewhere")
    return [1] * len(completions)
"""


@pytest.mark.one_backend
def test_a_function_may_start_and_end_processes_and_change_the_working_directory(train, backend):
    Path("elsewhere").mkdir()
    Path(file := f"with_processes_{backend}.py").write_text(WITH_PROCESSES)
    expected = {"terminated": -signal.SIGTERM, "spawned": 7, "moved": 1}
    line = train([f"{file}:{name}" for name in expected], steps=1, batch_size=1)
    assert {name: line[f"rewards/{name}/mean"] for name in expected} == expected
    assert Path("run/checkpoints/step-00000001").exists()


@pytest.mark.one_backend
@pytest.mark.parametrize("kind", ["returns", "waits", "async"])
def test_a_stop_that_also_ends_a_functions_process_changes_no_reward(train, kind):
    attempts = []

    def judge(completions, log_metric, **others):
        attempts.append(is_first := not attempts)
        log_metric("disturbed", is_first)
        if is_first:  # as from Ctrl-C or Slurm, which signal the function's processes too
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1000 if kind == "waits" else 0)
        return [0 if is_first else 1] * len(completions)

    async def judge_later(**keywords):
        rewards = judge(**keywords)
        await asyncio.sleep(0.1)
        return rewards

    with pytest.raises(Stopped):
        train(judge_later if kind == "async" else judge, batch_size=1)
    assert (column("run", "reward"), column("run", "disturbed")) == ([1], [0])
    assert Path("run/checkpoints/step-00000001").exists()


@pytest.mark.one_backend
def test_a_validation_gives_its_rewards_as_much_time_for_each_prompt_as_a_step(train, task):
    def slow(completions, **others):
        time.sleep(0.3)
        return [1] * len(completions)

    keys = {"data": {"validation": task["data"]["path"]}, "parallel": {"timeout": 2}}
    assert train(slow, steps=1, batch_size=1, **keys)["val_reward"] == 1


@pytest.mark.one_backend
def test_a_callable_object_is_never_copied(train):
    class Counter:
        def __init__(self):
            self.lock, self.calls = threading.Lock(), 0

        def __call__(self, **keywords):
            self.calls += 1
            return near(**keywords)

    counter = Counter()
    train(counter, stop_after=1)
    train(counter)
    assert counter.calls == 3 * len(ROWS)


# Failures

RULE = "; return a list with a finite number, or None for no opinion, for each completion"
FAULTS = {
    "raised KeyError: 'answer' (": lambda: {}["answer"],
    "raised SystemExit: 3 (": lambda: sys.exit(3),
    "returned 2 value(s) for 3 completions" + RULE: lambda: [1, 2],
    "returned None" + RULE: lambda: None,
    "returned 'abc'" + RULE: lambda: "abc",
    "returned array(1.)" + RULE: lambda: np.array(1.0),
    "returned '2' for completion 2" + RULE: lambda: [1, "2", 3],
    "returned [1] for completion 1" + RULE: lambda: [[1], [2], [3]],
    "returned nan for completion 3" + RULE: lambda: [1, 2, math.nan],
    "returned -inf for completion 1" + RULE: lambda: [-math.inf, 2, 3],
    "returned 1e+300 for completion 1" + RULE: lambda: [1e300, 2, 3],
}


def with_fault(mesh, task, message):
    def faulty(wanted, **others):
        return FAULTS[message]() if wanted[0] == 120 else [0, 1, 2]

    return first_step(mesh, task, [near, faulty])


@pytest.mark.one_backend
@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_told_with_the_function_and_the_row(mesh, task, message):
    found = with_fault(mesh, task, message)
    assert found.startswith(
        f"the reward faulty, called for {task['data']['path']}, line 4, {message}"
    )


@pytest.mark.one_backend
@pytest.mark.layouts("dp=2", "tp=2", "pp=2")
def test_a_fault_on_one_rank_is_raised_on_all(ranks, layout, task):
    first, second = ranks.run(layout, with_fault, task, "raised KeyError: 'answer' (")
    assert first == second
    assert f"KeyError: 'answer' ({__file__}, line " in first


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("fault", "parallel"),
    [
        ("raises", {}),
        ("hangs", {"timeout": 1}),
        ("in validation", {}),
        pytest.param("hangs", {"timeout": 20, "dp": 2}, marks=[pytest.mark.slow, pytest.mark.long]),
        pytest.param("raises", {"tp": 2}, marks=[pytest.mark.slow, pytest.mark.long]),
        pytest.param("in validation", {"pp": 2}, marks=[pytest.mark.slow, pytest.mark.long]),
    ],
)
def test_the_last_good_step_is_saved_and_the_run_resumes_on_its_curve(train, fault, parallel):
    def reward(trainer_state, wanted, **others):
        at = 200 if fault == "in validation" else 120
        if trainer_state.global_step == 2 and wanted[0] == at:
            time.sleep(1000 if fault == "hangs" else 0)
            raise OSError("no judge")
        return near(wanted=wanted, **others)

    data = {"validation": chats.write_rows("held.jsonl", [{"prompt": "held", "wanted": 200}])}
    keys = {"data": data, "eval_every": 1, "steps": 4}
    told = r"had not returned after \S+ s" if fault == "hangs" else "raised OSError: no judge"
    with pytest.raises(RunError, match=f"the reward reward, .*{told}.*; step 2 is saved in"):
        train(reward, parallel=parallel, **keys)
    assert column("run", "step") == [1, 2]

    train(near, **keys)
    train(near, out="plain", **keys)
    for key in ("reward", "grad_norm", "num_tokens"):
        assert column("run", key) == pytest.approx(column("plain", key), rel=1e-5)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        ("absent.py:good", "absent.py cannot be read"),
        ("my.py:god", "my.py has no function god; did you mean 'good'"),
        ("my.py", 'name a file and its function, as in "my.py:my_function"'),
        ("my.py:LIMIT", "which is of type int; name a function"),
        ("my.py:narrow", r"unexpected keyword argument 'prompts'.*end with \*\*kwargs"),
        ("my.py:greedy", "missing a required argument: 'answer'.*log_extra, wanted"),
        ("my:good", 'as in "my.py:good"'),
        ("good", 'as in "rewards.py:good"'),
        (3, "rewards has 3; give a name"),
        (Judge, "rewards has <class"),
    ],
)
def test_a_reward_that_cannot_be_called_is_refused_before_ranks_start(train, rewards, message):
    Path("my.py").write_text(
        "LIMIT = 3\ndef good(**x): ...\ndef narrow(completions): ...\ndef greedy(answer, **x): ..."
    )
    with pytest.raises(InputError, match=message):
        train(rewards, parallel={"dp": 2})
    assert not Path("run").exists()


def test_a_key_of_several_objectives_names_them_all():
    owners = TrainConfig.built_in_settings()["loss_type"]
    assert {"dpo", "grpo"} <= set(owners)
    with pytest.raises(InputError, match=" or ".join(f'"{name}"' for name in owners)):
        TrainConfig.parse({"loss_type": "dapo"})


# A stored run is data

CODE = """
import pathlib
from tests.rollouts import calling_model
from tests.rollouts.scoring import near
pathlib.Path("imported").touch()
"""


@pytest.fixture
def stored(train):
    """A run of one step, whose file of rewards has not been imported as it is now."""
    Path("my.py").write_text(CODE)
    train("my.py:near", stop_after=1, reward_weights=[2.0])
    Path("my.py").write_text(CODE + "# changed\n")
    Path("imported").unlink()


@pytest.mark.one_backend
def test_a_stored_run_has_its_code_imported_only_if_that_is_named_again(
    stored, task, backend, capsys, monkeypatch
):
    cli_here("plan", "run", "--devices", 1, "--memory", "8GB")
    cli_here("export", "run", "exported")
    cli_here("generate", "run", "--prompt", "a", "--max-new-tokens", 1, "--backend", backend)
    assert "train.rewards" in refusal(capsys, "train", "run", "out=other")
    assert not Path("imported").exists()

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    advice = refusal(capsys, "train", "../run").partition("as with: polyshard ")[2]
    assert not Path("imported").exists()
    cli_here(*shlex.split(advice), "--backend", backend)
    assert column("../run", "step") == [1, 2, 3]


@pytest.mark.one_backend
def test_evaluation_measures_the_rewards_that_it_is_given(stored, task, backend, capsys):
    prompts, options = task["data"]["path"], {"backend": backend}
    words = "eval", "run", "--data", prompts, "--backend", backend
    assert refusal(capsys, *words).endswith("as with: --reward my.py:near")
    answers = [{"prompt": "a", "completion": "bc"}]
    assert "perplexity" in polyshard.evaluate("run", answers, **options)
    assert not Path("imported").exists()

    cli_here(*words, "--reward", "my.py:near", "--json")
    found = json.loads(capsys.readouterr().out)
    assert found["reward"] == pytest.approx(2 * found["rewards/near/mean"])
    assert found["prompts"] == len(ROWS)
    assert polyshard.evaluate("run", prompts, rewards=near, **options) == found
    others = polyshard.evaluate("run", prompts, rewards=[near, Judge()], **options)
    assert others["reward"] == pytest.approx(found["reward"])


@pytest.mark.one_backend
def test_a_model_that_no_run_has_trained_can_be_measured_by_rewards(task, backend, tmp_path):
    chats.write_model(tmp_path, eos_token_id=list(range(260)))  # so that its answers are short
    chats.write_tokenizer(tmp_path)
    found = polyshard.evaluate(tmp_path, ROWS, rewards=lambda wanted, **_: wanted, backend=backend)
    assert found["reward"] == 60


def stock(part: str) -> int:
    """Counts a part.

    Args:
        part: Its name.
    """
    return 1


@pytest.mark.one_backend
def test_a_loop_takes_functions_and_its_checkpoint_imports_none(mesh, tmp_path):
    calling_model.write_model(tmp_path / "model")

    def trainer(**keys):
        model = polyshard.load(tmp_path / "model", mesh)
        sizes = {"num_generations": 2, "max_completion_length": 3}
        return polyshard.Trainer(model, objective="grpo", rewards=Judge(), **sizes, **keys)

    first = trainer(tools=stock)
    line = first.step(prompt=[chats.turns("a")], wanted=[1000])
    assert -10 <= line["rewards/Judge/mean"] < -5
    first.save(saved := tmp_path / "saved")

    with pytest.raises(InputError, match=r"tools=\['test_reward_functions.py:stock'\]"):
        trainer().restore(saved)
    assert trainer(tools=stock).restore(saved) == 1
