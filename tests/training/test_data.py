import numpy as np
import pytest

from polyshard.training import data
from polyshard.weights.tokenizer import Bytes


def test_every_token_but_the_first_is_a_target_once():
    windows = data.Windows(np.arange(11), 4)
    ids, _, targets = (
        np.concatenate(part) for part in zip(*(windows[i] for i in range(3)), strict=True)
    )
    assert len(windows) == 3
    assert (ids.tolist(), targets.tolist()) == (list(range(10)), list(range(1, 11)))


def test_each_epoch_is_another_shuffle_of_everything():
    def order(seed, batch_size):
        steps = (
            data.step_samples(data.Windows(np.arange(11), 1), seed, step + 1, batch_size)
            for step in range(20 // batch_size)
        )
        return [int(sample.input_ids[0]) for samples in steps for sample in samples]

    first, second = order(0, 4)[:10], order(0, 4)[10:]
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert order(0, 4) == order(0, 5) != order(1, 4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends_give_the_same_tokens(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("né\r\nb".encode(encoding))
    assert data.read_text(tmp_path / "a.txt", Bytes(), 256, 8).tokens.tolist() == list(
        "né\nb".encode()
    )


def test_rows_take_labels_as_transformers_does(tmp_path):
    lines = '{"input_ids": [1, 2, 3]}\n\n{"input_ids": [4, 5, 6], "labels": [-100, -100, 7]}'
    (tmp_path / "a.jsonl").write_text(lines)
    rows = data.read_rows(tmp_path / "a.jsonl", 8, 3, "")
    assert [targets.tolist() for _, _, targets in rows] == [[2, 3, -100], [-100, 7, -100]]


def test_positions_pack_documents_into_a_row(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"input_ids": [1, 2, 3, 4, 5], "position_ids": [0, 1, 0, 1, 2]}'
    )
    (sample,) = data.step_samples(data.read_rows(tmp_path / "a.jsonl", 8, 5, ""), 0, 1, 1)
    assert (sample.lengths, sample.targets.tolist()) == ([2, 3], [2, -100, 4, 5, -100])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ("[1, 2]", "has no input_ids"),
        ('{"input_ids": []}', "one or more integers"),
        ('{"input_ids": [1.5]}', "one or more integers"),
        ('{"input_ids": [true]}', "one or more integers"),
        ('{"input_ids": [8]}', "token id 8 is outside the vocabulary of 8"),
        ('{"input_ids": [1], "labels": [-1]}', "label -1 is outside"),
        ('{"input_ids": [1], "labels": [1, 1]}', "has 2 labels for 1 input_ids"),
        ('{"input_ids": [1, 0], "attention_mask": [1, 0]}', "has padding"),
        ('{"input_ids": [1], "label": [1]}', "did you mean 'labels'"),
        ('{"input_ids": [1, 1, 1, 1]}', "has 4 tokens, more than the limit"),
    ],
    ids=range(12),
)
def test_a_bad_row_is_reported_by_line(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1]}\n\n' + line)
    with pytest.raises(ValueError, match=f"a.jsonl, line 3: .*{message}"):
        data.read_rows(tmp_path / "a.jsonl", 8, 3, "the limit")


def test_files_that_would_teach_nothing_or_the_wrong_thing_are_refused(tmp_path):
    (tmp_path / "a").write_text('{"input_ids": [1, 2], "labels": [1, -100]}')
    with pytest.raises(ValueError, match="nothing to predict"):
        data.read_rows(tmp_path / "a", 8, 3, "")
    with pytest.raises(ValueError, match="seems to hold token ids"):
        data.read_text(tmp_path / "a", Bytes(), 256, 3)
