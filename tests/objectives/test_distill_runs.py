"""Distillation through the whole job: each kind of rows, resuming, evaluating, and refusals."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.objectives.distill import Distill
from polyshard_conformance.checks import assert_close
from tests import chats, oracle, runs
from tests.helpers import ONEFLOW_OR_TORCH, QUICK, cli_here, column, long, refusal
from tests.objectives import distilling

CHATS = [{"messages": chats.turns("hi", "yes", f"say {i}", str(i))} for i in range(6)]
SMALL = {"hidden_size": 8, "intermediate_size": 8, "initializer_range": 0.3}
MIXED = "train.on_policy=0.5", "train.max_completion_length=5"
PROMPTS = "train.on_policy=1", "train.max_completion_length=5", "train.distill_beta=1"
PROMPTS += "data.path=prompts.jsonl", "data.validation=prompts.jsonl"
PLAN = "plan", "run.toml", "--devices=2", "--memory=1GB", "--json"


@pytest.fixture(autouse=True)
def distillation(project):
    """The teacher is wider, and its vocabulary is padded."""
    chats.write_tokenizer(chats.write_model("student", **SMALL))
    chats.write_tokenizer(write_teacher("teacher"))
    chats.write_rows("chats.jsonl", CHATS)
    chats.write_rows("prompts.jsonl", [{"prompt": row["messages"][:3]} for row in CHATS])
    Path("run.toml").write_text(
        'device = "cpu"\nout = "run"\n[model]\nfrom = "./student"\n'
        '[data]\npath = "chats.jsonl"\nvalidation = "chats.jsonl"\n'
        '[train]\nobjective = "distill"\nteacher = "./teacher"\n'
        "steps = 4\nbatch_size = 3\nmicro_batch_size = 2\nlr = 1e-2\neps = 1e-4\n"
    )


def write_teacher(folder, **fields):
    return chats.write_model(folder, **{"vocab_size": 272, "initializer_range": 0.2} | fields)


def first_validation(out="run"):
    return json.loads(Path(out, "run.json").read_text())["initial_validation"]["val_loss"]


@pytest.mark.parametrize(
    "settings",
    [
        ["data.pack=true", "train.optimizer=muon"],
        ["data.path=text.txt", "data.validation=text.txt", "data.seq_len=32", "lora.r=2"],
        long(MIXED),
        PROMPTS,
        long([*PROMPTS[:3], "lora.r=2"]),
    ],
    ids=["packed", "text", "mixed", "prompts", "chats as prompts"],
)
def test_a_run_learns_and_eval_gives_its_best_validation(settings):
    runs.train(*settings, "train.eval_every=2")
    best = min(loss for loss in column("run", "val_loss") if loss)
    assert best < first_validation()
    given = dict(setting.split("=") for setting in settings)
    options = {"seq_len": 32} if "data.seq_len" in given else {}
    data = given.get("data.validation", "chats.jsonl")
    assert_close(polyshard.evaluate("run/best", data, device="cpu", **options)["loss"], best)
    assert any(column("run", "completions/mean_length")) == ("train.on_policy" in given)
    assert Path("run/completions.jsonl").exists() == ("train.on_policy" in given)


def test_validation_is_on_the_rows_answers_unless_the_student_writes_them_all():
    runs.train("train.steps=1")
    runs.train("train.steps=1", "out=mixed", *MIXED)
    assert first_validation("mixed") == first_validation()
    runs.train("train.steps=1", "out=on-text", "data.validation=text.txt", *MIXED)
    found = polyshard.evaluate("on-text", "text.txt", device="cpu")
    assert_close(found["loss"], column("on-text", "val_loss")[-1])

    runs.train("out=still", "train.lr=0", "train.eval_every=2", *PROMPTS)
    assert set(column("still", "val_loss")) == {None, first_validation("still")}
    assert len(set(column("still", "loss"))) == 4


class Scaled(Distill):
    scale: float = 1.0

    def loss(self, head, hidden, batch):
        return super().loss(head, hidden, batch) * self.scale


def test_a_subclass_is_validated_with_its_own_settings():
    runs.train("train.steps=1")
    runs.train("train.steps=1", "out=scaled", f"train.objective={__file__}:Scaled", "train.scale=3")
    assert_close(first_validation("scaled"), 3 * first_validation())


def test_an_answer_stays_within_seq_len_and_the_first_two_of_a_step_are_recorded():
    chats.write_rows("rows.jsonl", [{"prompt": f"say {i}", "completion": "!"} for i in range(6)])
    runs.train(
        "data.path=rows.jsonl", "data.validation=[]", "data.seq_len=9", "train.on_policy=0.99"
    )
    assert column("run", "completions/max_length") == [9 - len("^say 0")] * 4
    records = list(map(json.loads, Path("run/completions.jsonl").read_text().splitlines()))
    assert [x["step"] for x in records] == [1, 1, 2, 2, 3, 3, 4, 4]
    decode = polyshard.load_tokenizer("student").decode
    for record in records:
        assert record["prompt"][:-1] == "say "
        assert record["completion"] == decode(record["completion_ids"])


@pytest.mark.long
def test_eval_may_divide_the_experts_of_a_teacher(saved):
    chats.write_rows("ids.jsonl", [{"input_ids": [3, 4, 5, i]} for i in range(6)])
    models = f"model.from={saved('llama')}", f"train.teacher={saved('mixtral')}"
    runs.train(*models, "data.path=ids.jsonl", "data.validation=ids.jsonl", "train.steps=1")
    found = polyshard.evaluate("run", "ids.jsonl", device="cpu", backend=QUICK, dp=2, ep=2)
    assert_close(found["loss"], column("run", "val_loss")[-1])


@pytest.mark.slow
def test_a_run_resumes_on_another_backend_and_layout():
    expected = runs.train("out=whole", *MIXED)
    runs.train(f"backend={ONEFLOW_OR_TORCH}", "train.stop_after=2", *MIXED)
    assert_close(runs.train(f"backend={QUICK}", "parallel.tp=2", *MIXED), expected)
    assert column("run", "targets") == column("whole", "targets")
    assert Path("run/completions.jsonl").read_text() == Path("whole/completions.jsonl").read_text()


def test_a_run_may_teach_a_new_model_and_a_teacher_needs_no_tokenizer():
    runs.train("train.steps=1", "out=first", f"train.teacher=./{write_teacher('bare')}")
    Path("run.toml").write_text(Path("run.toml").read_text().replace("./teacher", "./first"))
    losses = runs.train("model.from=./first", "train.steps=1")
    assert_close(losses, [0], 1e-6)


def test_a_loops_trainer_distils_and_goes_on_from_its_checkpoint():
    ids = np.random.default_rng(0).integers(0, 256, (3, 8))
    labels = np.where(np.arange(8) < 4, -100, ids)

    def trainer(**settings):
        model = polyshard.load("./student", polyshard.init(QUICK, device="cpu"))
        return polyshard.Trainer(model, objective="distill", teacher="./teacher", **settings)

    rows = [(None, [(x, np.append(y[1:], -100))]) for x, y in zip(ids, labels, strict=True)]
    exact = distilling.divergence(oracle.load("student"), oracle.load("teacher"), rows)
    assert_close(trainer().step(input_ids=ids, labels=labels)["loss"], exact.item())

    first, second = (trainer(on_policy=0.5, max_completion_length=3) for _ in range(2))
    first.step(input_ids=ids, labels=labels)
    first.save("loop")
    second.restore("loop")
    lines = [each.step(input_ids=ids, labels=labels) for each in (first, second)]
    assert lines[0]["loss"] == lines[1]["loss"]
    with pytest.raises(InputError, match="a row has several documents"):
        first.step(input_ids=ids, labels=labels, position_ids=np.tile(np.arange(4), (3, 2)))

    line = trainer(on_policy=1, max_completion_length=3).step(prompt=["a", "bc"])
    assert line["targets"] == 2 * line["completions/mean_length"]


def test_a_loops_answers_end_with_a_turn_once_its_labels_have_one():
    model = polyshard.load("./student", polyshard.init(QUICK, device="cpu"))
    trainer = polyshard.Trainer(
        model, objective="distill", teacher="./teacher", on_policy=0.5, max_completion_length=2
    )
    for last, ends in ((7, [chats.END]), (chats.CLOSE, [chats.END, chats.CLOSE])):
        trainer.step(input_ids=[[5, 6, last]], labels=[[-100, -100, last]])
        assert model.spec.end_tokens == ends


def test_a_loop_cannot_give_what_only_the_student_reads():
    model = polyshard.load("./student", polyshard.init(QUICK, device="cpu"))
    teacher = write_teacher("./less", vocab_size=200, max_position_embeddings=4, eos_token_id=1)
    trainer = polyshard.Trainer(model, objective="distill", teacher=teacher)
    for ids, message in (
        ([[1, 200]], "token id 200, outside"),
        ([[1] * 5], "teacher's 4 positions"),
    ):
        with pytest.raises(InputError, match=message):
            trainer.step(input_ids=ids, labels=ids)


def test_what_cannot_work_is_refused_before_a_run_begins(saved, capsys):
    shutil.copytree("teacher", "swapped")
    file = Path("swapped/tokenizer.json")
    file.write_text(file.read_text().replace("<|open|>", "<|begin|>"))
    polyshard.save(polyshard.load("./teacher", polyshard.init(QUICK), num_labels=2), "classifier")
    write_teacher("narrow", vocab_size=258)
    write_teacher("tiny", vocab_size=120, eos_token_id=1)
    write_teacher("short", max_position_embeddings=16)
    write_teacher("one-head", num_attention_heads=1)
    chats.write_rows(
        "two.jsonl", [{"input_ids": [1] * 4, "labels": [-100, 1] * 2, "position_ids": [0, 1] * 2}]
    )
    chats.write_rows("ids.jsonl", [{"input_ids": [1, 2, 3]}])
    refusals = {
        "data.path=prompts.jsonl": "or set train.on_policy=1",
        "train.on_policy=0.5 data.path=ids.jsonl": "ids.jsonl has targets from its start",
        'train.teacher=""': "teacher is not set",
        "train.max_completion_length=5": "no effect while on_policy is 0",
        "train.teacher=./swapped": r"id 258 is '<\|begin\|>' to the teacher",
        "train.teacher=./classifier": "is a classifier",
        f"train.teacher={saved('t5')}": "use a teacher without an encoder",
        "train.teacher=./narrow": "token id 259, outside the teacher's vocabulary of 258",
        "train.teacher=./short": "set data.seq_len to 16 or fewer",
        "train.teacher=./one-head parallel.tp=2": "runs in the same layout",
        "train.teacher=./tiny parallel.tp=2": "use tp <= 1",
        "parallel.dp=2 parallel.ep=2": "has no experts",
        "train.on_policy=0.5 data.pack=true": "data.pack is true",
        "train.on_policy=1 data.pack=true": "data.pack is true",
        "train.on_policy=0.5 data.path=text.txt": "text.txt is plain text",
        "train.on_policy=0.5 data.path=two.jsonl": "a row has several documents",
    }
    for settings, message in refusals.items():
        with pytest.raises(InputError, match=message):
            runs.train(*settings.split())
        assert not Path("run").exists()
    for teacher in ("./swapped", "./classifier", saved("t5")):
        line = refusal(capsys, *PLAN, f"train.teacher={teacher}")
        assert re.search(refusals[f"train.teacher={teacher}"], line)
    for teacher, degrees in (("./teacher", {1, 2}), ("./tiny", {1})):
        cli_here(*PLAN, f"train.teacher={teacher}")
        assert {x["tp"] for x in json.loads(capsys.readouterr().out)["layouts"]} == degrees
    with pytest.raises(InputError, match="name such a run, or leave out --objective"):
        polyshard.evaluate("student", "chats.jsonl", objective="distill")
    assert runs.train(
        "train.teacher=./short", "data.path=text.txt", "data.validation=text.txt", "data.seq_len=16"
    )
