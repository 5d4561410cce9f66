"""The commands on the example plugin's BERT, with its own head, inputs and unshifted labels."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.testing import assert_parity
from polyshard.training.config_file import read_config
from polyshard.training.run import Run
from polyshard_conformance.checks import assert_close
from tests import chats, runs
from tests.helpers import QUICK, cli_here, column, long, refusal
from tests.models.test_bert_files import installed, save_bert
from tests.objectives import judging

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnop", "##a", "##b"]
FIRSTS = ["a b c", "d ab", "e f g h i j k l m n o p", "k", "a b c d e f g"]
SECONDS = ["d e", "f g h i j k l m", "a", "l m", "h i j k l m n"]
CLASSES = [2, 0, 1, 0, 2]
MASKED = [
    {"input_ids": [2, 4, 9, 3, 4, 3], "labels": [2, 7, -100, -100, 11, 3]},
    {"input_ids": [4], "labels": [8]},
    {"input_ids": [2, 5, 4, 3], "labels": [-100, -100, 6, -100]},
]
MASKED[0]["token_type_ids"] = [0, 0, 0, 0, 1, 1]
CLASSIFY = "train.objective=classify", "data.path=pairs.jsonl"
CLASSIFY += "data.seq_len=12", "data.overlong=truncate"


@pytest.fixture(autouse=True)
def bert(project, monkeypatch):
    import transformers

    save_bert("BertForMaskedLM", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocabulary).save_pretrained("model")
    rows = zip(FIRSTS, SECONDS, CLASSES, strict=True)
    chats.write_rows("pairs.jsonl", [{"text": a, "text_pair": b, "label": c} for a, b, c in rows])
    chats.write_rows("masked.jsonl", MASKED)
    train = "".join(f"{key} = {value!r}\n" for key, value in judging.TRAIN.items())
    Path("run.toml").write_text(
        f'device = "cpu"\nout = "run"\n[model]\nfrom = "./model"\n[train]\n{train}'
    )
    with installed():
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path[-2:]), prepend=os.pathsep)
        yield


def assert_run_equals(figures, weights):
    assert_close(
        {name: column("run", name) for name in figures[0]},
        {name: [step[name] for step in figures] for name in figures[0]},
    )
    ours = runs.stored("run", ["weight"]).items()
    ours = {k.removeprefix("weight:").replace("decoder.bias", "bias"): x for k, x in ours}
    assert_close(ours, weights)


@pytest.mark.one_backend
def test_it_classifies_pairs_of_texts_as_in_transformers(backend):
    import torch
    import transformers

    runs.train(*CLASSIFY, "out=start", "train.steps=1", "train.lr=0")
    cli_here("export", "start", "classifier")
    runs.train(*CLASSIFY, f"backend={backend}")

    model = transformers.AutoModelForSequenceClassification.from_pretrained("classifier")
    inputs = transformers.AutoTokenizer.from_pretrained("classifier")(
        FIRSTS, SECONDS, truncation=True, max_length=12, padding=True, return_tensors="pt"
    )

    def step():
        output = model(**inputs, labels=torch.tensor(CLASSES))
        return output.loss, {"accuracy": np.mean(output.logits.argmax(1).numpy() == CLASSES)}

    figures, _, weights = judging.in_a_plain_loop(model, step)
    assert_run_equals(figures, weights)
    measured = polyshard.evaluate("run", "pairs.jsonl", seq_len=12, overlong="truncate")
    assert_close(measured["loss"], step()[0].item())


def test_a_single_text_has_its_tokenizers_special_tokens():
    chats.write_rows("texts.jsonl", [{"text": "A ab", "label": 0}, {"text": "z", "label": 1}])
    run = Run.read(read_config(Path("run.toml"), [*CLASSIFY, "data.path=texts.jsonl"]))
    spelt = [[WORDS[i] for i in sample.input_ids] for sample in run.dataset.in_order(0, 2)]
    assert spelt == [["[CLS]", "a", "a", "##b", "[SEP]"], ["[CLS]", "[UNK]", "[SEP]"]]


@pytest.mark.parametrize("pack", [[], ["data.pack=true", "data.seq_len=7", "train.batch_size=2"]])
def test_masked_rows_train_with_their_own_labels_and_types(pack):
    import torch
    import transformers

    runs.train("data.path=masked.jsonl", "train.batch_size=3", *pack)
    model = transformers.AutoModelForMaskedLM.from_pretrained("model")

    def step():
        counts = [sum(label >= 0 for label in row["labels"]) for row in MASKED]
        losses = [model(**{k: torch.tensor([x]) for k, x in row.items()}).loss for row in MASKED]
        return sum(loss * n for loss, n in zip(losses, counts, strict=True)) / sum(counts), {}

    figures, _, weights = judging.in_a_plain_loop(model, step)
    assert_run_equals(figures, weights)
    measured = polyshard.evaluate("run", "masked.jsonl", device="cpu")
    assert_close([measured["loss"], measured["tokens"]], [step()[0].item(), 6])


@pytest.mark.parametrize(
    ("rows", "more", "message"),
    [
        ([{"text": "a b"}], [], "line 1: holds text, and this bert .* would see its targets"),
        ([], ["data.path=text.txt"], "text.txt: holds text, and this bert"),
        (judging.PAIRS, ["train.objective=dpo"], 'would see its targets; use "reward"'),
        ([{"input_ids": [2, 5, 3]}], [], "line 1: has no labels"),
        ([{"input_ids": [2, 5], "labels": [1, 37]}], [], "line 1: has the label 37"),
        ([MASKED[1] | {"token_type_ids": [2]}], [], "line 1: token_type_ids must be integers from"),
        ([MASKED[1] | {"token_type_ids": [0.5]}], [], "line 1: its token_type_ids must be whole"),
    ],
)
def test_what_it_cannot_learn_from_is_refused(capsys, rows, more, message):
    data = f"data.path={chats.write_rows('rows.jsonl', rows)}"
    assert re.search(message, refusal(capsys, "train", "run.toml", data, *more))
    assert not Path("run").exists()


def test_it_does_not_generate(capsys):
    assert "cannot generate" in refusal(capsys, "generate", "./model", "--prompt=a", "--tp=2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "target"),
    [
        (CLASSIFY, "tp=2,sequence=true"),
        long((*CLASSIFY, "lora.r=2"), "cp=2"),
        long(("data.path=masked.jsonl",), "pp=2"),
    ],
)
def test_parity_compares_its_heads_with_transformers(job, target):
    assert_parity("run.toml", "transformers", f"{QUICK}:{target}", overrides=job)
