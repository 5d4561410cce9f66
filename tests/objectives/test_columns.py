"""An objective's columns reach its loss with their tokens, and the manual's losses equal fp64."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.data.config import DataConfig
from polyshard.data.reading import DataReader
from polyshard.data.row_kinds import ExtraColumns, Rows
from polyshard.tokenization.tokenizer import Bytes
from tests import chats, oracle, runs
from tests.helpers import column
from tests.objectives import judging

PAGE = Path(__file__).parents[2] / "docs/adding-an-objective.md"
SPEC = polyshard.GPT2Spec(vocab_size=300, n_embd=8, n_layer=1, n_head=2, n_positions=64)
BOTH = ExtraColumns(of_rows={"rank": -1.0}, of_tokens={"weight": 1.0})
WEIGHTED = [
    {"input_ids": [4, 9, 7, 5, 30, 2], "weight": [9.0, 0.5, 2.0, 0.0, 1.5, 3.0]},
    {"input_ids": [8, 8, 3], "labels": [-100, -100, 3], "weight": 2.5},
    {"input_ids": [1, 2]},
    {"input_ids": [6, 5, 4, 3, 2, 1, 7], "weight": [1, 2, 3, 4, 5, 6, 7]},
]
ROW_WEIGHTS = [2.0, 0.5, 1.0, 0.0, 3.0]


def read(rows, kind=Rows.EXAMPLES, wanted=BOTH, spec=SPEC, **keys):
    path = chats.write_rows("rows.jsonl", rows) if isinstance(rows, list) else rows
    config = DataConfig.parse({"path": path} | keys)
    parts = DataReader(config, spec, Bytes(), rows=kind, wanted=wanted).for_training()
    return [sample for part in parts if part for sample in part.in_order(0, len(part))]


def weighted_targets(samples):
    """List each target with its weight, and with the rank of its document."""
    return [
        (target, weight, rank)
        for x in samples
        for target, weight, rank in zip(
            x.targets.tolist(),
            x.extras["weight"].tolist(),
            np.repeat(x.document_extras["rank"], x.lengths).tolist(),
            strict=True,
        )
        if target >= 0
    ]


@pytest.mark.usefixtures("project")
class TestReading:
    @pytest.mark.parametrize("pack", [False, True])
    def test_a_weight_stays_with_its_label(self, pack):
        rows = [
            {"input_ids": [1, 2, 3], "weight": [10, 20, 30], "rank": 7},
            {"input_ids": [4, 5, 6, 7], "position_ids": [0, 1, 0, 1], "weight": 0.5},
            {"input_ids": list(range(10, 20)), "weight": list(range(10)), "rank": 2},
            {"prompt": "a", "completion": "b", "rank": 3},
        ]
        samples = read(rows, seq_len=7, overlong="truncate", pack=pack)
        assert len(samples) == (3 if pack else 4)
        cut = [(10 + i, i, 2) for i in range(1, 8)]
        expected = [(2, 20, 7), (3, 30, 7), (5, 0.5, -1), (7, 0.5, -1), *cut, (ord("b"), 1, 3)]
        assert weighted_targets(samples) == expected

    @pytest.mark.parametrize("keys", [{}, {"pack": False}, {"validation_split": 0.4}])
    def test_windows_of_text_keep_their_documents_values(self, keys):
        rows = [{"text": chr(i) * (i - 95), "weight": i, "rank": -i} for i in range(97, 104)]
        found = weighted_targets(read(rows, seq_len=4, **keys))
        assert sorted(found) == [(i, i, -i) for i in range(97, 104) for _ in range(i - 96)]

    def test_both_answers_of_a_pair_have_its_values(self):
        rows = [{"prompt": "p", "chosen": "a", "rejected": "b", "weight": 3, "rank": 4}]
        assert weighted_targets(read(rows, Rows.PAIRS)) == [(97, 3, 4), (98, 3, 4)]

    def test_an_encoder_decoders_weights_go_with_its_labels(self):
        rows = [{"input_ids": [1, 2, 3], "labels": [4, 5], "weight": [0.5, 2]}]
        spec = polyshard.T5Spec(**oracle.MODELS["t5"][1])
        assert weighted_targets(read(rows, spec=spec)) == [(4, 0.5, -1), (5, 2, -1)]

    def test_a_table_spells_them_and_a_text_file_has_the_defaults(self):
        Path("rows.csv").write_text('input_ids,Weight,rank\n"[1, 2]","[0, 0.25]",1e1\n"[3, 4]",,\n')
        assert weighted_targets(read("rows.csv")) == [(2, 0.25, 10), (4, 1, -1)]
        assert {found[1:] for found in weighted_targets(read("text.txt"))} == {(1, -1)}

    @pytest.mark.parametrize(
        ("rows", "message"),
        [
            (
                [{"text": "ab", "rank": 1}, {"text": "ab"}],
                "line 2: has no rank, which the objective",
            ),
            ("text.txt", "text.txt: has no rank"),
            ([{"text": "ab", "rank": [1]}], r"line 1: its rank is \[1\]; give one finite number"),
            ([{"text": "ab", "rank": 1, "weight": 1e39}], "its weight is 1e.39"),
            ([{"text": "ab", "rank": 1, "weight": [1, 1]}], "give the row as input_ids"),
            ([{"input_ids": [1, 2], "rank": 1, "weight": [1]}], "has 1 weight for 2 input_ids"),
            ([{"input_ids": [1, 2], "rank": 1, "weight": [1, None]}], "number for each token"),
        ],
    )
    def test_a_bad_cell_is_refused_with_its_row(self, rows, message):
        with pytest.raises(InputError, match=message):
            read(rows, wanted=ExtraColumns({"rank": None}, {"weight": 1.0}))

    def test_they_are_part_of_a_runs_data_and_of_its_evaluation(self):
        Path("loss.py").write_text(in_the_manual("Weighted"))
        own = "train.objective=loss.py:Weighted", "train.z_loss=0", "data.path=rows.jsonl"
        chats.write_rows("rows.jsonl", [{"text": "one two three", "weight": 3}])
        runs.train(*own, "data.validation=rows.jsonl", "train.stop_after=1", "train.eval_every=1")
        plain = polyshard.evaluate("run", "rows.jsonl", device="cpu")["loss"]
        assert column("run", "val_loss") == [pytest.approx(3 * plain)]
        weighted = polyshard.evaluate(
            "run", "rows.jsonl", device="cpu", objective="loss.py:Weighted"
        )
        assert weighted["loss"] == pytest.approx(3 * plain)
        chats.write_rows("rows.jsonl", [{"text": "one two three", "weight": 2}])
        with pytest.raises(InputError, match=r"different run: data\.path \(its tokens\)"):
            runs.train(*own)

    def test_a_wrong_declaration_is_refused(self):
        Path("loss.py").write_text(
            in_the_manual("Weighted").replace('{"weight": 1.0}', '["weight"]')
        )
        with pytest.raises(InputError, match=r"Weighted.token_columns is \['weight'\]; map"):
            runs.train("train.objective=loss.py:Weighted")


def in_the_manual(name):
    blocks = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    return next(block for block in blocks if f"class {name}(" in block)


@functools.cache
def weighted_in_fp64(source):
    import torch

    model = oracle.load(source)

    def step():
        total, count = 0, 0
        for row in WEIGHTED:
            ids = torch.tensor(row["input_ids"])
            labels = torch.tensor(row.get("labels", row["input_ids"]))[1:]
            weights = (torch.ones(len(ids)) * torch.tensor(row.get("weight", 1.0)))[1:]
            logits = model(ids[None]).logits[0, :-1]
            losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
            total += (losses * weights + 0.1 * logits.logsumexp(1) ** 2)[labels >= 0].sum()
            count += (labels >= 0).sum()
        return total / count, {}

    return judging.in_a_plain_loop(model, step)


@pytest.mark.layouts(*judging.LAYOUTS)
@pytest.mark.one_backend
def test_a_weighted_loss_with_a_z_loss_equals_fp64(ranks, layout, saved, tmp_path):
    (tmp_path / "loss.py").write_text(in_the_manual("Weighted"))
    data = chats.write_rows(tmp_path / "rows.jsonl", WEIGHTED)
    train = {"objective": f"{tmp_path}/loss.py:Weighted", "z_loss": 0.1}
    source, packed = saved("llama-odd"), {"pack": True, "seq_len": 8}
    judging.assert_trains_like(weighted_in_fp64(source), ranks, layout, source, data, train, packed)


@pytest.mark.layouts("tp=1", "tp=2,cp=2")
@pytest.mark.one_backend
def test_a_weighted_loss_of_a_classifier_equals_fp64(ranks, layout, tmp_path):
    import torch
    import transformers

    _, labels = judging.LABELS["single_label_classification"]
    source = judging.write_classifier(tmp_path / "model", 3)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source).double()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)

    def step():
        scores = model(**tokenizer(judging.TEXTS, padding=True, return_tensors="pt")).logits
        errors = ((scores.softmax(1) - torch.eye(3)[labels]) ** 2).sum(1)
        accuracy = np.mean(scores.argmax(1).numpy() == labels)
        return (errors * torch.tensor(ROW_WEIGHTS)).mean(), {"accuracy": accuracy}

    rows = zip(judging.labelled(labels), ROW_WEIGHTS, strict=True)
    data = chats.write_rows(tmp_path / "rows.jsonl", [row | {"weight": x} for row, x in rows])
    (tmp_path / "loss.py").write_text(in_the_manual("Brier"))
    train = {"objective": f"{tmp_path}/loss.py:Brier"}
    expected = judging.in_a_plain_loop(model, step)
    judging.assert_trains_like(expected, ranks, layout, source, data, train)
