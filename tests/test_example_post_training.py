"""The examples of the guides to GRPO and to distillation, on the real models, with fewer steps."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from tests.helpers import cli_here, column
from tests.test_examples import EXAMPLES, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_only_an_answer_that_ends_with_the_right_number_alone_is_rewarded():
    right = ["93", "The largest number is 93."]
    wrong = ["", "52", "930", "193", "-93", "9.3", "52, 16, 26, 93", "It is 93.\n\nQuestion:"]
    completions = [[{"role": "assistant", "content": text}] for text in right + wrong]
    correct = runpy.run_path(EXAMPLES / "largest.py")["correct"]
    assert correct(completions, [93] * len(completions)) == [1] * len(right) + [0] * len(wrong)


@pytest.mark.long
def test_grpo_gets_a_gradient_from_lists_that_are_not_held_out():
    run(sys.executable, EXAMPLES / "largest.py", "runs/largest-data")
    every = [row for path in Path("runs/largest-data").iterdir() for row in rows(path)]
    lists = [row["prompt"][-1]["content"].partition(": ")[2].split(", ") for row in every]
    assert len(set(map(frozenset, lists))) == len(every)

    Path("examples").symlink_to(EXAMPLES)
    held_out = Path("runs/largest-data/validation.jsonl")
    held_out.write_text(held_out.read_text().splitlines()[0])
    brief = "--device=cpu", "train.steps=1", "train.batch_size=4"
    cli_here("train", "examples/largest.toml", *brief)
    assert 0 < column("runs/largest", "reward")[-1] < 1
    assert column("runs/largest", "grad_norm")[-1] > 0


def test_a_student_nears_its_teacher_on_paragraphs_that_are_not_held_out():
    run(sys.executable, EXAMPLES / "manual.py", "runs/manual-data")
    every = [row for path in Path("runs/manual-data").iterdir() for row in rows(path)]
    paragraphs = [line for row in every for line in row["text"].split("\n")]
    assert len(set(paragraphs)) == len(paragraphs)

    teacher = "train.objective=distill", "train.teacher=HuggingFaceTB/SmolLM2-135M"
    brief = "--device=cpu", "train.steps=6", "train.warmup_steps=0", "data.seq_len=64"
    cli_here("train", EXAMPLES / "manual.toml", *teacher, *brief)
    first, *_, last = column("runs/manual", "loss")
    assert last < first
