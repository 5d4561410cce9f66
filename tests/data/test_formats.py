"""JSON that spans lines, tables that pandas saved, and the limits on compressed data."""

import bz2
import gzip
import json
import lzma
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import feather, parquet

from polyshard.core.errors import InputError
from polyshard.data import documents
from polyshard.data.files import compression
from tests.data.test_data import DECODER, ROWS, T5, learned, read

pytestmark = pytest.mark.usefixtures("project")

LONG = DECODER.model_copy(update={"max_position_embeddings": 1 << 15})
COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda content: lzma.compress(content, preset=1),
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


@pytest.fixture
def clean():
    return read("clean.jsonl", ROWS, T5).digest


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_an_array_with_what_python_writes_in_other_columns(indent, encoding, clean):
    rows = [row | {"score": float("nan"), "low": -float("inf"), "id": 10**40} for row in ROWS]
    text = json.dumps(rows, indent=indent, ensure_ascii=False).replace("\n", "\r\n")
    assert read("a.json", text.encode(encoding), T5).digest == clean


def test_commas_that_editing_has_left(clean):
    lines = "".join(f"{json.dumps(row)},\n" for row in ROWS)
    assert read("a.json", f"[\n{lines}]\n", T5).digest == read("a.jsonl", lines, T5).digest == clean
    assert read("a.json", f"[{lines.strip()}]", T5).digest == clean


def test_indented_rows_that_were_joined_with_their_byte_order_marks(clean):
    joined = "".join(f"\ufeff{json.dumps(row, indent=2)}\n" for row in ROWS)
    assert read("a.json", joined, T5).digest == clean


def test_a_quoted_cell_of_two_lines_before_an_unused_column():
    table = 'prompt\tcompletion\ttopic\na\t"b\nc"\tx\nd\te\ty\n'
    assert learned(read("a.tsv", table)) == ["b\nc\1", "e\1"]
    unquoted = 'prompt\tcompletion\ttopic\na\t"b\tx\nd\te"\n'
    assert learned(read("a.tsv", unquoted)) == ['"b\1', 'e"\1']


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_is_read_in_flat_memory(indent, monkeypatch):
    monkeypatch.setattr("polyshard.data.formats.json_rows.LONGEST_LINE", 1 << 20)
    rows = [{"text": "ab", "notes": "x" * 40_000}] * 400
    expected = read("few.json", json.dumps([{"text": "ab"}] * 400)).digest
    Path("a.json").write_text(json.dumps(rows, indent=indent))
    tracemalloc.start()
    try:
        digest, peak = read("a.json").digest, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert digest == expected
    assert peak < Path("a.json").stat().st_size / 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"text": "a"},\n\n{\n"text": b}]', "line 5: is not JSON"),
        ('[\n{"text": "a"},\n\n{\n"body": "b"}]', "line 4: has none of these columns filled in"),
        (
            '[{"text": "a"}, {"text": "b"}, {"body": "c"}]',
            "row 3: has none of these columns filled in",
        ),
        ('[{"text": "a"}, {"text": b}]', "row 2: is not JSON"),
        ('[{"text": "a"},\n{"text": "b"}', "line 2: is not JSON"),
        ('[{"text": "a"}]\nThe end', "line 2: is not JSON"),
        ('[{"text": "a"},\n{"text": "\udce9"}]', "line 2: is neither UTF-8"),
        ('[\n{"text": "a"}, {"text": "' + "x" * (1 << 21) + '"}]', "line 2: is longer than"),
    ],
    ids=range(8),
)
def test_a_bad_row_of_an_array_is_located(content, message, monkeypatch):
    monkeypatch.setattr("polyshard.data.formats.json_rows.LONGEST_LINE", 1 << 20)
    with pytest.raises(InputError, match=rf"^a\.json, {message}"):
        read("a.json", content.encode(errors="surrogateescape"))


def test_a_streamed_row_of_many_small_values_is_refused_early(monkeypatch):
    monkeypatch.setattr("polyshard.data.formats.json_rows.LONGEST_LINE", 1 << 20)
    rows = [{"text": "ab", "notes": [{}] * 100_000}]
    with pytest.raises(InputError, match=r"a\.json, line 1: is longer than.*one row a line"):
        read("a.json", json.dumps(rows))
    assert learned(read("a.jsonl", rows)) == ["b\1"]


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records", "values"])
def test_every_orient_of_pandas(orient, indent, clean):
    import pandas

    frame = pandas.DataFrame(ROWS, index=[7, 3]).assign(score=[1.5, None])
    frame.to_json("a.json", orient=orient, indent=indent)
    if orient == "values":  # which has no names of columns
        with pytest.raises(InputError, match='orient="records"'):
            read("a.json", spec=T5)
    else:
        assert read("a.json", spec=T5).digest == clean


def test_a_table_with_the_index_of_pandas(clean):
    import pandas

    frame = pandas.DataFrame(ROWS, index=[7, 3]).assign(score=[1.5, None])
    frame.to_csv("a.csv")
    frame.to_csv("a.tsv.gz", sep="\t", encoding="utf-16")
    frame.astype({"source": "category"}).to_parquet("a.parquet")
    frame.astype({"source": "category"}).to_feather("a.feather")
    for name in ("a.csv", "a.tsv.gz", "a.parquet", "a.feather"):
        assert read(name, spec=T5).digest == clean


@pytest.mark.parametrize("form", ["{}", "[\n{}]"])
@pytest.mark.parametrize("column", ["text", "notes"])
def test_no_depth_of_nesting_gives_a_traceback(form, column):
    for depth in (*range(200, 1100, 70), 100_000):
        row = f'{{"text": "ab", "{column}": {"[" * depth}{"]" * depth}}}'
        try:
            outcome = learned(read("a.json", form.format(row)))[0]
        except InputError as error:
            outcome = str(error)
        assert outcome == "b\1" or "a.json, line" in outcome
    assert "nests deeper than the limit" in outcome


def test_compression_is_known_by_the_content(clean):
    content = Path("clean.jsonl").read_bytes()
    for kind, compress in COMPRESS.items():
        for name in (f"a.jsonl.{kind}", "a.jsonl"):
            assert read(name, compress(content), T5).digest == clean
        with pytest.raises(InputError, match="damaged or cut short"):
            read(f"a.jsonl.{kind}", compress(content)[:-9], T5)
        assert read(f"unpacked.jsonl.{kind}", content, T5).digest == clean
    skipped = b"\x50\x2a\x4d\x18\4\0\0\0size"  # the frame with which pzstd begins
    assert read("a.jsonl.zst", skipped + COMPRESS["zst"](content), T5).digest == clean


@pytest.fixture
def untokenised(monkeypatch):
    """Fail the test if any text gets as far as the tokenizer."""
    for name in ("_long_text", "_tokenise_batch"):
        monkeypatch.setattr(documents.Encoder, name, lambda *_, **__: pytest.fail("tokenised"))


@pytest.mark.usefixtures("untokenised")
@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("a.txt.zst", b"a"),
        ("a.jsonl.zst", b'{"text": "a"}\n'),
        ("a.jsonl.gz", b'{"text": "a"}\n'),
        ("a.csv.xz", b"\n"),
        ("a.json.bz2", b" "),
    ],
)
def test_a_small_file_that_expands_to_a_gigabyte_is_refused(name, unit):
    part = COMPRESS[name.rpartition(".")[2]](unit * ((1 << 23) // len(unit)))
    with pytest.raises(InputError, match=rf"{name} expands past the limit of 64 MiB.*decompress"):
        read(name, part * 128)


@pytest.mark.usefixtures("untokenised")
@pytest.mark.parametrize("kind", ["repeated", "one cell", "many rows", "categories", "feather"])
def test_a_table_that_expands_too_far_is_refused(kind, monkeypatch):
    monkeypatch.setattr(compression, "ALLOWANCE", 1 << 20)
    texts = {"one cell": ["a" * (1 << 24)], "many rows": pyarrow.repeat("a", 1 << 21)}
    table = pyarrow.table({"text": texts.get(kind, ["a" * (1 << 16)] * 256)})
    if kind == "categories":
        table = pyarrow.table({"text": table["text"].dictionary_encode()})
    name = "a.feather" if kind in ("categories", "feather") else "a.parquet"
    write = feather.write_feather if name == "a.feather" else parquet.write_table
    write(table, name, compression="zstd")
    with pytest.raises(InputError, match=rf"{name} expands past the limit"):
        read(name)


@pytest.mark.parametrize("kind", [*COMPRESS, "parquet"])
def test_repetitive_corpora_stay_within_the_ratio(kind, monkeypatch):
    monkeypatch.setattr(compression, "ALLOWANCE", 0)
    random = np.random.default_rng(0)

    def words(count):
        return " ".join(f"w{word}" for word in random.integers(5000, size=count))

    system = words(3000)
    shared = [{"prompt": f"{system} {words(15)}", "completion": words(15)} for _ in range(100)]
    padded = [{"input_ids": [*random.integers(256, size=80).tolist(), *[0] * 4016]} for _ in shared]
    for rows in (shared, padded):
        content = "".join(json.dumps(row) + "\n" for row in rows).encode()
        if kind == "parquet":
            parquet.write_table(
                pyarrow.Table.from_pylist(rows), name := "a.parquet", compression="zstd"
            )
        else:
            Path(name := f"a.jsonl.{kind}").write_bytes(COMPRESS[kind](content))
        assert len(read(name, spec=LONG)) == len(rows)
