"""Data mixtures by `data.weights`, and held-out data by `data.validation_split`."""

from collections import Counter

import pytest

from polyshard.data.config import DataConfig
from polyshard.data.reading import DataReader
from tests import runs
from tests.chats import write_rows
from tests.data.test_data import BYTES, DECODER, learned, read
from tests.helpers import column

pytestmark = pytest.mark.usefixtures("project")


def letters(name, text):
    return write_rows(name, [{"prompt": "?", "completion": letter} for letter in text])


def split(path, share, **settings):
    config = DataConfig.parse({"path": path, "validation_split": share, **settings})
    return DataReader(config, DECODER, BYTES).for_training()


def test_each_path_has_its_share_and_its_own_epochs():
    paths = [letters("a.jsonl", "abcde"), letters("b.jsonl", "XYZ"), letters("c.jsonl", "0")]
    dataset = read(paths, weights=[3, 0.9, 0.1])

    def drawn(seed, size):
        steps = (dataset.step(seed, step + 1, size) for step in range(120 // size))
        return "".join(chr(sample.input_ids[1]) for samples in steps for sample in samples)

    text = drawn(0, 8)
    assert text == drawn(0, 5) != drawn(1, 8)
    assert Counter(text) == dict.fromkeys("abcde", 18) | dict.fromkeys("XYZ", 9) | {"0": 3}
    assert {sum(map(str.islower, text[i : i + 4])) for i in range(0, 120, 4)} == {3}
    lower = [letter for letter in text if letter.islower()]
    epochs = ["".join(lower[i : i + 5]) for i in range(0, 90, 5)]
    assert {"".join(sorted(epoch)) for epoch in epochs} == {"abcde"} != set(epochs)
    assert "75.0% of the draws from a.jsonl: 5 samples" in str(dataset)


def test_a_mixture_of_text_and_examples_resumes_exactly(backend):
    letters("a.jsonl", "abc")
    mixed = [f"backend={backend}", 'data.path=["text.txt", "a.jsonl"]', "data.validation_split=0.3"]
    runs.train(*mixed, "data.weights=[2, 1]", "train.stop_after=3")
    with pytest.raises(ValueError, match=r"data\.weights was"):
        runs.train(*mixed, "data.weights=[1, 1]")
    resumed = runs.train(*mixed, "data.weights=[4, 2]")
    assert resumed == runs.train(*mixed, "data.weights=[2, 1]", "out=unbroken")
    assert column("run", "val_loss")[-1] == column("unbroken", "val_loss")[-1] > 0


@pytest.mark.parametrize("kind", ["completion", "text"])
def test_a_split_takes_whole_rows_however_they_are_packed(kind):
    words = [f"{i:02}" * (1 + i % 3) for i in range(40)]
    rows = [{"text": f"?{x}"} if kind == "text" else {"prompt": "?", kind: x} for x in words]
    found = []
    for settings in ({"pack": False}, {"pack": True, "seq_len": 16}):
        parts = split(write_rows("a.jsonl", rows), 0.1, **settings)
        train, held = ("".join(learned(part)).split("\1")[:-1] for part in parts)
        assert (len(held), sorted(train + held)) == (4, sorted(words))
        found.append(held)
    assert found[0] == found[1] != words[-4:]


def test_one_document_gives_up_its_end_and_one_row_nothing():
    read("a.txt", "0123456789")
    assert [learned(part) for part in split("a.txt", 0.3)] == [["123456"], ["89"]]
    with pytest.raises(ValueError, match=r"validation_split of a\.jsonl has nothing to predict"):
        split(letters("a.jsonl", "a"), 0.5)
