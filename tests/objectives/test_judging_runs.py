"""`reward` and `classify` through the whole job, starting from a language model."""

import json
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.testing import assert_parity
from polyshard_conformance.checks import assert_close
from tests import chats, runs
from tests.helpers import ONEFLOW_OR_TORCH, QUICK, cli, cli_here, column, long, refusal
from tests.objectives import judging

NAMES = ["good", "bad", "fair", "bad", "good"]
REWARD = "train.objective=reward", "data.path=pairs.jsonl", "data.validation=pairs.jsonl"
CLASSIFY = "train.objective=classify", "data.path=named.jsonl", "data.validation=named.jsonl"
JOBS = {"reward": REWARD, "classify": CLASSIFY}


@pytest.fixture(autouse=True)
def tuning(project):
    judging.write_language_model("base")
    chats.write_rows("pairs.jsonl", judging.PAIRS)
    chats.write_rows("named.jsonl", judging.labelled(NAMES))
    train = "steps = 4\nbatch_size = 3\nmicro_batch_size = 2\nlr = 1e-2\neps = 1e-4\n"
    Path("run.toml").write_text(
        f'device = "cpu"\nout = "run"\n[model]\nfrom = "./base"\n[train]\n{train}'
    )


def metrics_by_transformers(folder, job):
    """Return what `eval` should give, from a padded batch through transformers."""
    if job == "classify":
        scores, config = judging.scores_by_transformers(folder, judging.TEXTS)
        classes = [config.label2id[name] for name in NAMES]
        losses = np.log(np.exp(scores).sum(1)) - scores[range(5), classes]
        return {"loss": losses.mean(), "accuracy": (scores.argmax(1) == classes).mean(), "rows": 5}
    texts = [row["prompt"] + row[key] for row in judging.PAIRS for key in ("chosen", "rejected")]
    scores, _ = judging.scores_by_transformers(
        folder, [x.removesuffix("</s>") + "</s>" for x in texts]
    )
    leads = scores[::2, 0] - scores[1::2, 0]
    loss = np.logaddexp(0, [row["margin"] for row in judging.PAIRS] - leads).mean()
    rewards = {"min_reward": scores.min(), "mean_reward": scores.mean(), "max_reward": scores.max()}
    return {
        "loss": loss,
        "accuracy": (leads > 0).mean(),
        "margin": leads.mean(),
        "pairs": 5,
    } | rewards


@pytest.mark.parametrize("lora", [[], ["lora.r=2"]], ids=["whole", "lora"])
@pytest.mark.parametrize("job", JOBS)
def test_the_run_its_export_and_transformers_agree(job, lora):
    """Neither the model nor its tokenizer has a padding token at first."""
    runs.train(*JOBS[job], *lora, "train.eval_every=1")
    first = json.loads(Path("run/run.json").read_text())["initial_validation"]["val_loss"]
    assert min(column("run", "val_loss")) < first
    cli_here("export", "run/best", "exported")
    expected = metrics_by_transformers("exported", job)
    data = JOBS[job][1].partition("=")[2]
    for source in ("run/best", "exported"):
        assert_close(polyshard.evaluate(source, data, device="cpu", micro_batch_size=1), expected)
    best = int(np.argmin(column("run", "val_loss")))
    logged = {name: column("run", f"val_{name}")[best] for name in expected}
    assert_close(logged | dict.fromkeys(expected.keys() & {"rows", "pairs"}, 5), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "lora"), [("classify", ["lora.r=2"]), long("reward", []), long("classify", [])]
)
def test_a_run_resumes_on_another_backend_and_layout(job, lora):
    expected = runs.train(*JOBS[job], *lora, "out=unbroken")
    runs.train(*JOBS[job], *lora, "train.stop_after=1", f"backend={ONEFLOW_OR_TORCH}")
    runs.train(*JOBS[job], *lora, "train.stop_after=2")  # which names the language model again
    done = cli("train", "run", "--device=cpu", f"--backend={QUICK}", "--tp=2")
    assert done.returncode == 0, done.stderr
    assert_close(column("run", "loss"), expected)
    assert_close(runs.stored("run", ["weight"]), runs.stored("unbroken", ["weight"]))


def test_a_resumed_run_keeps_its_classes_when_its_data_changes(capsys):
    runs.train(*CLASSIFY, "train.stop_after=1")
    assert "3 output(s) for single_label_classification (bad, fair, good), and is new" in (
        capsys.readouterr().err
    )
    more = *CLASSIFY, "data.allow_change=true"
    chats.write_rows("named.jsonl", judging.labelled(["good", "awful", "good", "good", "good"]))
    assert "line 2: has the label 'awful'" in refusal(capsys, "train", "run.toml", *more)
    chats.write_rows("named.jsonl", judging.labelled(["good"] * 5))
    runs.train(*more)
    assert polyshard.load("run", polyshard.init("torch")).spec.id2label == ["bad", "fair", "good"]


def test_what_a_classifier_cannot_do_is_refused(capsys):
    runs.train(*CLASSIFY, "train.steps=1")
    again = "train", "run.toml", "model.from=run", "out=again"
    assert "is a classifier, with 3" in refusal(capsys, *again, "data.path=text.txt")
    assert "compares one score" in refusal(capsys, *again, *REWARD)
    assert "compares one score" in refusal(capsys, "eval", "run", "--data=pairs.jsonl")
    assert "cannot generate" in refusal(capsys, "generate", "run", "--prompt=a", "--tp=2")
    scoring = "eval", "./base", "--data=named.jsonl", "--objective=classify"
    assert "has one for each token" in refusal(capsys, *scoring)
    assert not Path("again").exists()


def test_the_padding_token_is_the_tokenizers_and_the_export_pads_with_it(capsys):
    chats.write_tokenizer("base", pad_token="<|open|>")
    for out, given, expected in [("usual", [], chats.OPEN), ("set", [chats.CLOSE], chats.CLOSE)]:
        runs.train(
            *CLASSIFY, f"out={out}", "train.steps=1", *(f"model.pad_token_id={x}" for x in given)
        )
        cli_here("export", out, f"{out}-exported")
        assert judging.scores_by_transformers(f"{out}-exported", ["a"])[1].pad_token_id == expected
        ours = polyshard.evaluate(out, "named.jsonl", device="cpu")
        assert_close(ours, metrics_by_transformers(f"{out}-exported", "classify"))
    message = refusal(capsys, "train", "run.toml", *CLASSIFY, "model.pad_token_id=7")
    assert f"would score the padding; set model.pad_token_id={chats.OPEN}" in message


def test_a_regression_has_no_accuracy():
    chats.write_rows("named.jsonl", judging.labelled(judging.LABELS["regression"][1]))
    runs.train(*CLASSIFY, "train.steps=1")
    assert column("run", "accuracy") == column("run", "val_accuracy") == [None]
    assert polyshard.evaluate("run", "named.jsonl", device="cpu").keys() == {"loss", "rows"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "more", "target"),
    [
        ("reward", ["lora.r=2"], f"{QUICK}:tp=2,sequence=true"),
        long("reward", ["train.center_rewards_coefficient=0.1"], f"{QUICK}:cp=2"),
        long("classify", [], f"{QUICK}:pp=2"),
    ],
)
def test_parity_compares_it_with_transformers(job, more, target):
    assert_parity("run.toml", "transformers", target, overrides=[*JOBS[job], *more])


@pytest.mark.parametrize("problem", judging.LABELS)
def test_the_oracles_definition_equals_transformers(problem):
    import transformers

    from polyshard.tools.parity.oracle.training import train
    from polyshard.training.run import Run

    outputs, labels = judging.LABELS[problem]
    source = judging.write_classifier(Path(problem).absolute(), outputs)
    data = chats.write_rows("rows.jsonl", judging.labelled(labels))
    run = Run.read(judging.config_of(source, data, objective="classify"))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    steps, config = [run.dataset.in_order(0, 5)] * judging.STEPS, run.config.train
    results = train(model, config, steps, learning_rate=config.learning_rate)
    expected = [step["loss"] for step in judging.by_transformers(source, problem)[0]]
    assert_close([result.loss for result in results], expected)


def test_the_planner_counts_the_small_head_and_both_answers(capsys):
    def seconds(*settings):
        sizes = "data.seq_len=64", "model.vocab_size=50000", "--devices=2", "--memory=1GB"
        cli_here("plan", "run.toml", *settings, *sizes, "--json")
        return json.loads(capsys.readouterr().out)["layouts"][0]["seconds"]

    assert seconds(*CLASSIFY) < seconds(*REWARD) < seconds("data.path=text.txt")
    assert seconds("train.objective=classify", "model.num_labels=3") == seconds(*CLASSIFY)
    with pytest.raises(InputError, match=r"set model\.num_labels or data\.path"):
        seconds("train.objective=classify")
