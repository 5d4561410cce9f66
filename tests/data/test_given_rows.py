"""Rows from Python train as the same rows in a file do, and the run keeps them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.training.config_file import read_values
from tests import chats, runs
from tests.helpers import cli_here, column, names_in

pytestmark = pytest.mark.usefixtures("project")

ROWS = [{"prompt": f"say {i}:", "completion": " é" * (i + 1)} for i in range(7)]


def config_with(*overrides, **data):
    values = read_values(Path("run.toml"), overrides)
    return values | {"data": values["data"] | data}


def as_dataset(rows):
    import datasets

    return datasets.Dataset.from_list(rows[::-1]).select(range(len(rows))[::-1])


@pytest.mark.parametrize("kind", [list, as_dataset])
def test_rows_are_a_file_that_the_run_keeps(kind):
    files = chats.write_rows("rows.jsonl", ROWS), chats.write_rows("held.jsonl", ROWS[:2])
    runs.train(f"data.path={files[0]}", f"data.validation={files[1]}", "out=from-files")
    polyshard.train(config_with("train.stop_after=2", path=kind(ROWS), validation=kind(ROWS[:2])))
    polyshard.train(config_with("train.stop_after=4", path=kind(ROWS)))
    assert len(names_in("run/rows")) == 2
    Path("run").rename("moved")
    cli_here("train", "moved", "--device=cpu")
    for key in ("loss", "val_loss"):
        assert column("moved", key) == column("from-files", key)
    result = polyshard.evaluate("moved", kind(ROWS[:2]), device="cpu", micro_batch_size=2)
    assert result["loss"] == column("moved", "val_loss")[-1]


def test_a_new_run_like_a_stored_one_has_its_own_rows():
    polyshard.train(config_with("train.steps=1", path=ROWS))
    cli_here("train", "run", "out=second", "--device=cpu")
    shutil.rmtree("run")
    cli_here("train", "second", "train.steps=2", "--device=cpu")
    assert len(column("second", "loss")) == 2


def test_a_data_set_does_not_give_one_tool_call_the_arguments_of_another():
    def chat(**arguments):
        call = {"type": "function", "function": {"name": "stock", "arguments": arguments}}
        return {
            "messages": [
                *chats.turns("q"),
                {"role": "assistant", "content": "", "tool_calls": [call]},
            ]
        }

    rows = [chat(part="bolt"), chat(city="Oslo")]
    chats.write_tokenizer(chats.write_model())
    listed, stored = (polyshard.evaluate("base", x, device="cpu") for x in (rows, as_dataset(rows)))
    assert stored == listed


def test_rows_may_hold_arrays_and_be_mixed_with_files():
    rows = [{"input_ids": np.arange(2, 9)}]
    polyshard.train(config_with("train.steps=1", path=[rows, "text.txt"], weights=[4, 1]))
    assert column("run", "targets") == [4 * 6 + 32]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"txet": "a"}], "data.path, row 1: has none of these columns filled in"),
        ([{"text": "ab"}, "cd"], "data.path, row 2 is 'cd'"),
        ([{"text": "ab", "image": object()}], "row 1 cannot be stored"),
        (iter(ROWS), "give a list of dicts"),
        ({"train": ROWS}, "one split"),
    ],
)
def test_bad_rows_are_refused_and_leave_nothing(rows, message):
    with pytest.raises(ValueError, match=message):
        polyshard.train(config_with(path=rows))
    assert not Path("run").exists()
