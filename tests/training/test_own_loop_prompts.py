"""A loop gives its prompts as columns, and takes the steps that the command takes on those rows."""

import json
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.training.config_file import read_config
from polyshard.training.run import Run
from polyshard.training.start import start
from polyshard_conformance.checks import assert_close
from tests import chats
from tests.helpers import cli_here

REWARD = """
def near(prompts, completions, completion_ids, answer, **others):
    assert all(x[0]["role"] == "user" for x in prompts) and completions[0][0]["role"] == "assistant"
    return [-abs(ids[-1] - wanted) / 100 for ids, wanted in zip(completion_ids, answer)]
"""
ROWS = [
    {"prompt": chats.turns("q" * i), "answer": 40 * i, "context": "secret"} for i in range(1, 7)
]
KEYS = {"objective": "grpo", "num_generations": 4, "max_completion_length": 24}
KEYS |= {"lr": 1e-2, "steps": 3}
COMPARED = ("reward", "grad_norm", "completions/mean_length")
SPEC = polyshard.GPT2Spec(vocab_size=256, n_layer=1, n_embd=8, n_head=2, n_positions=8)


def cpu():
    return polyshard.init("torch", device="cpu")


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """A run's folder, the keys of its [train], its rows for each step, and its metrics."""
    folder = tmp_path_factory.mktemp("prompts")
    chats.write_model(folder / "base", hidden_size=16, intermediate_size=16)
    chats.write_tokenizer(folder / "base")
    (folder / "rewards.py").write_text(REWARD)
    keys = KEYS | {"rewards": [f"{folder}/rewards.py:near"]}
    values = {
        "device": "cpu",
        "out": str(folder / "run"),
        "model": {"from": str(folder / "base")},
        "data": {"path": chats.write_rows(folder / "rows.jsonl", ROWS)},
        "train": keys | {"batch_size": 3},
    }
    run = Run.read(read_config(values, []))
    rows = [[sample.row for sample in run.samples_of(step)] for step in (1, 2, 3)]
    steps = [[(row.prompt, row.columns["answer"]) for row in each] for each in rows]
    start(values)
    lines = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
    return folder, keys, steps, [[line[name] for name in COMPARED] for line in lines]


def _step(trainer, rows):
    group = trainer.model.mesh.dp
    own = rows if group.size == 1 else (rows[:1], rows[1:])[group.rank]  # the later one has more
    line = trainer.step(prompt=[x for x, _ in own], answer=np.array([x for _, x in own]))
    return [line[name] for name in COMPARED]


def _go_on(mesh, folder, keys, steps):
    trainer = polyshard.Trainer(polyshard.load(folder, mesh), **keys)
    return [_step(trainer, rows) for rows in steps[trainer.restore(folder) :]]


@pytest.mark.slow
@pytest.mark.one_backend
def test_a_loop_takes_the_commands_steps_and_goes_on_in_another_layout(ranks, command, tmp_path):
    folder, keys, steps, expected = command
    trainer = polyshard.Trainer(polyshard.load(folder / "base", cpu()), **keys)
    found = [_step(trainer, steps[0])]
    assert trainer.model.spec.end_tokens == [chats.END, chats.CLOSE]
    trainer.save(tmp_path)
    found += ranks.run("tp=2,dp=2", _go_on, tmp_path, keys, steps)[0]
    assert_close(found, expected)
    assert min(norm for _, norm, _ in expected) > 0


def test_generating_from_a_runs_rows_reads_the_prompts_that_it_trained_on(command, capsys):
    folder = command[0]
    cli_here("generate", folder / "run", "--data", folder / "rows.jsonl", "--max-new-tokens=1")
    assert "the first prompt: <s><|open|>user\\nq<|close|>" in "".join(capsys.readouterr())


def watched(spec=SPEC, **keys):
    """A trainer, and the keywords of each call of its reward function."""
    calls = []

    def first_id(completion_ids, **others):
        calls.append(others)
        return [float(ids[0]) for ids in completion_ids]

    keys = KEYS | {"rewards": [first_id], "num_generations": 2} | keys
    return polyshard.Trainer(polyshard.build(spec, cpu()), **keys), calls


@pytest.mark.parametrize(
    "spec", [SPEC, polyshard.T5Spec(vocab_size=256, d_model=8, d_kv=4, d_ff=8, num_layers=1)]
)
def test_padded_ids_give_the_step_of_their_text(spec):
    import torch

    of_text, _ = watched(spec, tokenizer=polyshard.load_tokenizer("bytes"))
    expected = of_text.step(prompt=["a", "bcd"], label=[1, 2])
    of_ids, calls = watched(spec)
    ids = torch.tensor([[0, 0, 97], [98, 99, 100]])
    found = of_ids.step(input_ids=ids, attention_mask=ids > 0, label=torch.tensor([1, 2]))
    assert [found[name] for name in COMPARED] == [expected[name] for name in COMPARED]
    seen = [pair for call in calls for pair in zip(call["prompts"], call["label"], strict=True)]
    assert seen == [([97], 1)] * 2 + [([98, 99, 100], 2)] * 2
    assert "attention_mask" not in calls[0]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"prompt": "one"}, "give a list with an entry for each prompt"),
        ({"prompt": chats.turns("q")}, "prompt is one chat"),
        ({"prompt": ["a", "b"], "answer": [1]}, "give each the same number"),
        ({"prompt": []}, "1 or more"),
        ({"input_ids": [[1]], "prompts": ["a"]}, "row 1: has a column called prompts"),
        ({"question": ["a"]}, "rename a column to prompt$"),
        ({"prompt": ["a"]}, "row 1: holds text, and the model has no tokenizer; give the Trainer"),
        ({"input_ids": [[1], [1] * 8]}, "row 2: has a prompt of 8 tokens, and no room"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "differ in shape"),
    ],
)
def test_wrong_columns_are_refused_before_anything_is_sampled(inputs, message):
    trainer, calls = watched()
    with pytest.raises(InputError, match=message):
        trainer.step(**inputs)
    assert (calls, trainer.steps_done) == ([], 0)


def _step_on_other_rows(mesh, keys):
    trainer = polyshard.Trainer(polyshard.build(SPEC, mesh), **keys)
    with pytest.raises(InputError, match="the ranks disagree: prompt"):
        trainer.step(input_ids=[[1, 2 + (mesh.rank == 3)]])
    with pytest.raises(InputError, match="the inputs of rank 3, row 1"):
        trainer.step(input_ids=[[1, 999 if mesh.rank == 3 else 2]])


@pytest.mark.slow
@pytest.mark.one_backend
def test_one_ranks_mistake_is_raised_on_all(ranks, command):
    ranks.run("tp=2,dp=2", _step_on_other_rows, command[1])
