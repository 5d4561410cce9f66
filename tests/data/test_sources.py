"""Finding data files, telling data from other files, and reporting them in the summary."""

import io
import json
import re
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

from polyshard.data.config import DataConfig
from polyshard.data.reading import DataReader
from tests import runs
from tests.chats import write_rows
from tests.data.test_data import BYTES, DECODER, learned, listed, read
from tests.hub import Hub, serving

pytestmark = pytest.mark.usefixtures("project")

ROWS = [{"prompt": "one ", "completion": "1"}, {"prompt": "two ", "completion": "2"}]
OTHER = [{"prompt": "six ", "completion": "6"}]


def validation(path):
    return learned(DataReader(DataConfig(path=path), DECODER, BYTES).read([path]))


def test_zstd_in_several_frames():
    import pyarrow

    lines = Path(write_rows("a.jsonl", ROWS)).read_bytes().splitlines(True)
    content = b"".join(pyarrow.compress(line, "zstd", asbytes=True) for line in lines)
    assert read("a.jsonl.zst", content).digest == read("a.jsonl").digest
    for damaged in (content[:-5], content[:4] + bytes([255] * 9)):
        with pytest.raises(ValueError, match="damaged or cut short"):
            read("a.jsonl.zst", damaged)


def test_arrow_files_and_saved_data_sets():
    import pyarrow
    from datasets import Dataset, DatasetDict
    from pyarrow import feather

    feather.write_feather(pyarrow.Table.from_pylist(ROWS), "file.arrow")
    splits = DatasetDict(test=Dataset.from_list(OTHER), train=Dataset.from_list(ROWS))
    splits.save_to_disk("saved", num_shards={"train": 2})
    for path in ("file.arrow", "saved", "saved/train", "saved/train/*.arrow"):
        assert learned(read(path)) == ["1\1", "2\1"]
    assert "files ignored: saved/test" in str(read("saved"))
    assert validation("saved") == ["6\1"]
    DatasetDict(a=splits["test"], b=splits["train"]).save_to_disk("unclear")
    with pytest.raises(ValueError, match=r"has the split\(s\) a, b, and none is called train"):
        read("unclear")
    with pytest.raises(ValueError, match="is not an Arrow file"):
        read("file.arrow", "text")


def test_a_data_set_on_the_hub(tmp_path, monkeypatch):
    old, new, name = "1" * 40, "2" * 40, "hf://datasets/someone/sums"
    for commit, rows in ((old, OTHER), (new, ROWS)):
        (folder := tmp_path / "hub" / commit / "data").mkdir(parents=True)
        folder.with_name("README.md").write_text("# Sums")
        write_rows(folder / "train-00000-of-00001.jsonl", rows)
        write_rows(folder / "test-00000-of-00001.jsonl", [{"prompt": "nil ", "completion": "0"}])
    with serving(Hub(tmp_path / "hub", {"main": new, "v1": old}), monkeypatch) as hub:
        for path in ("/data/train-00000-of-00001.jsonl", "/data/train*", "/data", "", "/"):
            assert learned(read(name + path)) == ["1\1", "2\1"]
        assert learned(read(f"{name}@v1/data")) == ["6\1"]
        assert validation(name) == ["0\1"]
        hub.faults[""] = "gated"
        with pytest.raises(ValueError, match=r"did not give hf://.* is gated"):
            read("hf://datasets/someone/closed")
        hub.faults.clear()
        for path, message in {
            f"{name}/absent.jsonl": "matches no file of someone/sums",
            f"{name}@v9": "check its name and revision",
            "s3://bucket/a.jsonl": "is neither a path nor like hf://datasets",
        }.items():
            with pytest.raises(ValueError, match=message):
                read(path)


def test_the_subsets_of_a_data_set_on_the_hub_are_not_merged(tmp_path, monkeypatch):
    commit, name = "4" * 40, "hf://datasets/someone/subsets"
    for subset, rows in (("main", ROWS), ("socratic", OTHER)):
        (folder := tmp_path / "hub" / commit / subset).mkdir(parents=True)
        write_rows(folder / "train-00000-of-00001.jsonl", rows)
    with serving(Hub(tmp_path / "hub", {"main": commit}), monkeypatch):
        with pytest.raises(ValueError, match=f"2 subsets, such as main, socratic.* {name}/main,"):
            read(name)
        assert learned(read(f"{name}/main")) == ["1\1", "2\1"]


@pytest.mark.parametrize("names", [("training", "test"), ("data", "eval"), ("train",), ("test",)])
def test_a_split_is_never_taken_for_the_other_purpose(names, tmp_path, monkeypatch):
    (folder := tmp_path / "hub" / ("3" * 40)).mkdir(parents=True)
    for name in names:
        write_rows(folder / f"{name}.jsonl", OTHER if name in ("test", "eval") else ROWS)
    address = f"hf://datasets/someone/{'-'.join(names)}"
    with serving(Hub(folder.parent, {"main": folder.name}), monkeypatch):
        if names == ("test",):
            with pytest.raises(ValueError, match="none is called train"):
                read(address)
        else:
            assert learned(read(address)) == ["1\1", "2\1"]
        if names == ("train",):
            with pytest.raises(ValueError, match="none is called validation"):
                validation(address)
        else:
            assert validation(address) == ["6\1"]


def test_the_summary_names_columns_and_shows_a_sample():
    shown = str(read("a.csv", "text,source,target\nlong story,web,spam\n"))
    assert "columns used: 'source', 'target'\n  columns ignored: 'text'" in shown
    assert "web\u27e6spam\1\u27e7" in shown
    shown = str(read("a.csv", "prompt,completion,notes\nGood day, how is it?,Fine\n"))
    assert "Good day\u27e6 how is it?\1\u27e7" in shown
    assert "7 \u27e68 9\u27e7" in str(read("a.jsonl", [{"input_ids": [7, 8, 9]}], tokenizer=None))


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("document", "path"),
    [
        ({"text": "a title", "data": [{"text": "a"}, {"text": "b"}]}, "data"),
        ({"version": 2, "splits": {"train": ROWS}}, "splits.train"),
    ],
)
def test_nested_rows_are_named(document, path, indent):
    with pytest.raises(ValueError, match=rf"has its rows nested in {path};.*jq -c '\.{path}\[\]'"):
        read("a.json", json.dumps(document, indent=indent))


def test_indented_objects_are_rows():
    assert learned(read("a.json", "\n".join(json.dumps(x, indent=1) for x in ROWS))) == [
        "1\1",
        "2\1",
    ]


def test_skipped_lines_and_missing_prompts_are_counted():
    shown = str(read("a.csv", "apple\npear\ntext\nplum\n"))
    assert "2 line(s) above the header skipped, the first at a.csv, line 1" in shown
    shown = str(read("a.jsonl", [*ROWS, {"prompt": None, "completion": "ab"}]))
    assert re.search(r"1 row\(s\) with an empty or null prompt.*a.jsonl, line 3", shown)


def test_what_lies_beside_the_data_is_named_and_left_out():
    Path("d").mkdir()
    write_rows("d/a.jsonl", ROWS)
    for name in ("README.md", "a.jsonl~", "make.py", "upload.sh", "LICENSE"):
        Path("d", name).write_text("not data")
    for path in ("d", "d/*"):
        assert learned(dataset := read(path)) == ["1\1", "2\1"]
        ignored = "d/LICENSE, d/README.md, d/a.jsonl~, d/make.py, d/upload.sh"
        assert f"files used: d/a.jsonl\n  files ignored: {ignored}" in str(dataset)
    assert learned(read("d/*.py")) == learned(read("d/README.md")) == ["ot data"]
    Path("d/0 notes.txt").write_text("to do")
    with pytest.raises(ValueError, match=r"d/0 notes\.txt is text while d/a\.jsonl, line 1 is an"):
        read("d")


@pytest.mark.parametrize(("out", "path"), [("d/run", "d"), ("d", "d"), ("d/run", "d/**/*.*")])
def test_a_runs_folder_is_never_data(out, path, capsys):
    Path("d").mkdir()
    Path("text.txt").rename("d/text.txt")
    runs.train(f"out={out}", f"data.path={path}", "train.stop_after=2")
    assert len(runs.train(f"out={out}", f"data.path={path}")) == 8
    assert capsys.readouterr().err.count("files used: d/text.txt\n") == 2
    assert "files used: d/text.txt\n" in str(read(path))


def test_an_editors_backup_of_a_text_is_not_learned_twice():
    Path("d").mkdir()
    for name in ("a.txt", "a.txt~", "README"):
        Path("d", name).write_text(f"in {name}")
    assert learned(dataset := read("d")) == learned(read("d/a.txt"))
    assert "files ignored: d/README, d/a.txt~" in str(dataset)


def _zipped():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "abc")
    return content.getvalue()


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *(
            (f"a.{kind}", POINTER, "a Git LFS pointer")
            for kind in ("txt", "jsonl", "parquet", "csv")
        ),
        ("a.zip", _zipped(), "a zip archive; unpack it"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "a PNG image"),
        ("a.txt", b"%PDF-1.7\n", "a PDF document"),
    ],
    ids=range(7),
)
def test_what_is_not_data_is_called_by_its_name(name, content, message):
    with pytest.raises(ValueError, match=f"{name} is {message}"):
        read(name, content)


@pytest.mark.parametrize("largest_always_verified", [0, 1 << 25])
def test_a_damaged_cache_is_rebuilt(monkeypatch, tmp_path, largest_always_verified):
    monkeypatch.setenv("POLYSHARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("polyshard.data.cache._ALWAYS_VERIFIED", largest_always_verified)
    expected = learned(read("text.txt"))
    (ids,) = tmp_path.glob("cache/*/ids")
    with ids.open("r+b") as file:
        file.seek(40)
        file.write(bytes(20))
    assert learned(read("text.txt")) == expected
    for content in ("{}", "[]", ""):
        ids.with_name("summary.json").write_text(content)
        assert learned(read("text.txt")) == expected


def test_a_megatron_corpus_is_mapped_where_it_lies(monkeypatch, tmp_path):
    monkeypatch.setenv("POLYSHARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("polyshard.data.formats.megatron._DOCUMENTS", 2)
    texts = ["abc", "", "defg", "hi", "jklmn"]

    def write(name, kind, code):
        documents = [np.array([*text.encode(), 1] if text else [], kind) for text in texts]
        Path(f"{name}.bin").write_bytes(b"".join(map(bytes, documents)))
        offsets = np.cumsum([0, *(each.nbytes for each in documents[:-1])])
        table = struct.pack("<5i5q6q", *map(len, documents), *offsets, *range(6))
        Path(f"{name}.idx").write_bytes(
            b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 5, 6) + table
        )

    write("short", "<u2", 8)
    write("wide", "<i4", 4)
    write_rows("between.jsonl", [{"text": "xyz"}])
    dataset = read(["short", "between.jsonl", "wide"], seq_len=7)
    assert [path.stat().st_size for path in tmp_path.glob("cache/*/ids")] == [4 * len("xyz\1")]
    same = read("same.jsonl", [{"text": text} for text in (*texts, "xyz", *texts)], seq_len=7)
    assert (dataset.digest, listed(dataset)) == (same.digest, listed(same))
    with pytest.raises(ValueError, match=r"short\.bin, document 4: token id 104 is outside"):
        read("short", spec=DECODER.model_copy(update={"vocab_size": 104}))


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_mask_column_limits_the_loss(name):
    row = {"input_ids": [5, 6, 7, 8], name: [0, 0, 1, 1]}
    assert listed(read("a.jsonl", [row]), "targets") == [[-100, 7, 8, -100]]
    both = row | {"labels": [5, 6, 7, -100]}
    assert listed(read("a.jsonl", [both]), "targets") == [[-100, 7, -100, -100]]
    with pytest.raises(ValueError, match=f"has 2 {name} for 4 input_ids"):
        read("a.jsonl", [row | {name: [0, 1]}])


def test_rows_that_trl_has_packed_keep_their_documents():
    (sample,) = read("a.jsonl", [{"input_ids": [5, 6, 7, 8, 9], "seq_lengths": [2, 3]}]).step(
        0, 1, 1
    )
    assert (sample.lengths, sample.targets.tolist()) == ((2, 3), [6, -100, 8, 9, -100])
