import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.core.random import addressed
from polyshard.data import documents
from polyshard.data.config import DataConfig
from polyshard.data.reading import DataReader

pytestmark = pytest.mark.usefixtures("project")

BYTES = polyshard.load_tokenizer("bytes")
DECODER = polyshard.LlamaSpec(vocab_size=256, eos_token_id=1, max_position_embeddings=200)
T5 = polyshard.T5Spec(vocab_size=256)
PAIRS = [('Où, "là"?', " oui\nnon"), ("b;c", "d")]
ROWS = [{"source": source, "target": target} for source, target in PAIRS]


def read(path, content=None, spec=DECODER, tokenizer=BYTES, **settings):
    if isinstance(content, list):
        content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content)
    if content is not None:
        Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    config = DataConfig.parse({"path": path, **settings})
    return DataReader(config, spec, tokenizer).for_training()[0]


def listed(dataset, field="input_ids"):
    return [getattr(dataset.sample(i, 0), field).tolist() for i in range(len(dataset))]


def learned(dataset):
    return [bytes(t for t in targets if t >= 0).decode() for targets in listed(dataset, "targets")]


def test_every_token_of_a_text_but_the_first_is_a_target_once():
    assert learned(read("a.txt", "0123456789a", seq_len=4)) == ["1234", "5678", "9a"]


def test_packed_documents_have_their_own_positions_and_do_not_predict_each_other():
    dataset = read("a.jsonl", [{"text": "abc"}, {"text": ""}, {"text": "defgh"}], seq_len=6)
    assert listed(dataset, "position_ids") == [[0, 1, 2, 3, 0, 1], [0, 1, 2]]
    assert learned(dataset) == ["bc\1ef", "gh\1"]
    assert "1 empty row(s)" in str(dataset)
    assert learned(read("a.jsonl", seq_len=4, pack=False)) == ["bc\1", "efgh", "\1"]


def test_a_long_text_in_a_row_is_one_document(monkeypatch):
    rows = [{"text": "ab"}, {"text": "x" * 50}, {"text": "cd"}]
    expected = read("a.jsonl", rows).digest
    monkeypatch.setattr(documents, "_BATCH", 9)
    assert read("b.jsonl", rows).digest == expected


def test_folders_globs_and_lists_are_read_in_order_and_once():
    Path("d é/sub").mkdir(parents=True)
    for name, text in {"b.txt": "bb", "a.TXT": "aa", "sub/c.md": "cc", ".DS_Store": "\0"}.items():
        Path("d é", name).write_text(text)
    for path in ("d é", "d é/**/*.*", ["d é/a.TXT", "d é"]):
        assert learned(read(path)) == ["a\1b\1c\1"]


def test_each_epoch_is_another_shuffle_of_everything():
    dataset = read("a.txt", "0123456789a", seq_len=1)

    def order(seed, size):
        steps = (dataset.step(seed, step + 1, size) for step in range(20 // size))
        return [int(sample.input_ids[0]) - 48 for samples in steps for sample in samples]

    first, second = order(0, 4)[:10], order(0, 4)[10:]
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert order(0, 4) == order(0, 5) != order(1, 4)
    places = addressed.permuted(
        addressed.splitmix64(0, np.arange(4000) // 10), np.arange(4000) % 10, 10
    )
    assert np.abs(places.reshape(400, 10).mean(0) - 4.5).max() < 0.5


def test_rows_of_ids_take_labels_as_transformers_does():
    rows = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5, 6], "labels": [-100, -100, 7]}]
    dataset = read("a.jsonl", rows, tokenizer=None)
    assert listed(dataset, "targets") == [[2, 3, -100], [-100, 7, -100]]
    (sample,) = read("a.jsonl", pack=True).step(0, 1, 1)
    assert (sample.lengths, sample.target_count) == ((3, 3), 3)


def test_positions_pack_documents_into_a_row():
    rows = [{"input_ids": [1, 2, 3, 4, 5], "position_ids": [0, 1, 0, 1, 2]}]
    (sample,) = read("a.jsonl", rows).step(0, 1, 1)
    assert (sample.lengths, sample.targets.tolist()) == ((2, 3), [2, -100, 4, 5, -100])


def test_only_the_completion_is_learned():
    dataset = read("a.jsonl", [{"prompt": "é?", "completion": " à", "id": 7}])
    assert (listed(dataset), learned(dataset)) == ([list("é? à\1".encode())], [" à\1"])


@pytest.mark.slow
def test_only_the_answers_of_a_chat_are_learned():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    turns = [("user", "Où?"), ("assistant", "Ici."), ("user", "Why?"), ("assistant", "Because")]
    messages = [{"role": role, "content": content} for role, content in turns]
    spec, reference = (
        polyshard.LlamaSpec(vocab_size=49152),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    sample = read("a.jsonl", [{"messages": messages}], spec, polyshard.load_tokenizer(name)).sample(
        0, 0
    )
    assert sample.input_ids.tolist() == reference.apply_chat_template(messages)["input_ids"]
    assert (
        reference.decode(sample.targets[sample.targets >= 0])
        == "Ici.<|im_end|>\nBecause<|im_end|>\n"
    )


def test_an_encoder_decoder_gets_a_source_and_a_shifted_target():
    for row in ({"source": "ab", "target": "c"}, {"input_ids": [97, 98], "labels": [99, 1]}):
        sample = read("a.jsonl", [row], T5).sample(0, 0)
        parts = sample.source.input_ids, sample.input_ids, sample.targets
        assert [part.tolist() for part in parts] == [[97, 98], [0, 99], [99, 1]]
    with pytest.raises(ValueError, match="a t5 learns from pairs"):
        read("text.txt", spec=T5)


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'source,target\n"Où, ""là""?"," oui\nnon"\nb;c,d\n'
SAVED = {
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "windows.JSONL": JSONL.replace("\n{", "\r\n\r\n{").encode("utf-16"),
    "unmarked.ndjson": JSONL.encode("utf-16-be"),
    "joined.jsonl": JSONL.replace("\n{", "\n\ufeff{"),
    "a b é.Jsonl.GZ": gzip.compress(JSONL.encode()),
    "case.jsonl": JSONL.replace("source", "Source").replace("target", " TARGET"),
    "array.json": json.dumps(ROWS, indent=2),
    "plain.csv": CSV,
    "excel.CSV": (
        "sep=;\nMy pairs;\n;\n" + 'Source;Target;\n"Où, ""là""?";" oui\nnon";\n\n"b;c";d;\n'
    )
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "padded.csv": 'id, target, source\n1, " oui\nnon", "Où, ""là""?"\n2, d, b;c',
    "excel.tsv": 'source\ttarget\n"Où, ""là""?"\t" oui\nnon"\nb;c\td\n'.encode("utf-16"),
    "joined.csv": CSV.replace("b;c", "source,target\nb;c"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_tokens(name):
    dataset = read(name, SAVED[name], T5)
    assert learned(dataset) == [f"{target}\1" for _, target in PAIRS]
    assert dataset.digest == read("clean.jsonl", ROWS, T5).digest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_encodings_and_line_ends_give_the_same_text(encoding):
    assert learned(read("a.txt", "né\r\nb\rc".encode(encoding))) == ["é\nb\nc"]


def test_a_tsv_without_quoting_or_header():
    content = '"Hi," he said\t"Hallo\nb\tc"\n'
    dataset = read("a.tsv", content, T5, columns={"source": 1, "target": 2})
    assert learned(dataset) == ['"Hallo\1', 'c"\1']


def test_parquet_with_columns_of_other_names():
    import pyarrow as pa
    from pyarrow import parquet

    sources, targets = zip(*PAIRS, strict=True)
    parquet.write_table(pa.table({"EN": sources, "de": targets, "source": [1, 2]}), "a.parquet")
    dataset = read("a.parquet", spec=T5, columns={"source": "en", "target": "de"})
    assert dataset.digest == read("clean.jsonl", ROWS, T5).digest
    parquet.write_table(pa.table({"input_ids": [[1, 2], [3, 999]]}), "a.parquet")
    with pytest.raises(ValueError, match=r"a\.parquet, row 2: token id 999"):
        read("a.parquet")


def test_megatron_files_by_any_of_their_names():
    Path("m_text.bin").write_bytes(np.arange(5, 12, dtype="<u2").tobytes())
    table = struct.pack("<3i3q3q", 2, 2, 3, 0, 4, 8, 0, 2, 3)  # two sentences, then one
    Path("m_text.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 3) + table)
    for path in ("m_text", "m_text.bin", "m_text.idx", "m_*"):
        assert listed(read(path, tokenizer=None), "targets") == [[6, 7, 8, -100, 10, 11]]
    with pytest.raises(ValueError, match="does not fit"):
        read("m_text.bin", b"\5\0")


def test_long_rows_are_counted_or_refused():
    pairs = [("a", "b"), ("a", "bcdefg"), ("aaaaaa", "b")]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    dataset = read("a.jsonl", rows, seq_len=4)
    assert learned(dataset) == ["b\1", "bcde"]
    assert "1 row(s) of over 4 tokens truncated, the first at a.jsonl, line 2" in str(dataset)
    assert "1 row(s) of over 4 tokens dropped, the first at a.jsonl, line 3" in str(dataset)
    assert "2 row(s) of over 4 tokens dropped" in str(read("a.jsonl", seq_len=4, overlong="drop"))
    with pytest.raises(ValueError, match=r"line 2: has 8 tokens, more than data\.seq_len"):
        read("a.jsonl", seq_len=4, overlong="error")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "is not JSON"),
        ("[" * 100_000, "nests deeper than the limit of 100"),
        ("x" * (1 << 25) + "x", "longer than the limit"),
        ("[1, 2]", "is not a JSON object"),
        ('{"body": "a"}', r"has none of these columns filled in.*\['body'\]"),
        ('{"input_ids": []}', "one or more integers"),
        ('{"input_ids": [1.5]}', "one or more integers"),
        ('{"input_ids": [true]}', "one or more integers"),
        ('{"input_ids": [256]}', "token id 256 is outside the vocabulary of 256"),
        ('{"input_ids": [1], "labels": [-1]}', "label -1 is outside"),
        ('{"input_ids": [1], "labels": [1, 1]}', "has 2 labels for 1 input_ids"),
        ('{"input_ids": [1, 0], "attention_mask": [1, 0]}', "has padding"),
        ('{"input_ids": [1], "label": [1]}', "did you mean 'labels'"),
        (json.dumps({"input_ids": [1] * 201}), "has 201 tokens, more than the model's 200"),
        ('{"text": "a", "Text": "b"}', "two spellings"),
        ('{"text": "ab"}', "cannot share a data set"),
        ('{"prompt": "a", "completion": 4}', "completion is 4; it must be text"),
        (r'{"prompt": "\ud800", "completion": "a"}', "half of a surrogate pair"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "has no answer"),
        ('{"text": "\udce9"}', "neither UTF-8 nor UTF-16"),
    ],
    ids=range(20),
)
def test_a_bad_row_is_reported_by_file_and_line(line, message):
    with pytest.raises(ValueError, match=f"a.jsonl, line 3: .*{message}"):
        read("a.jsonl", ('{"input_ids": [1, 2]}\n\n' + line).encode(errors="surrogateescape"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'source,target\n"a\nb",c\nd,e,f\n', "line 4: has 3 cell"),
        ("a.csv", 'source,target\na,b\n"c,d\n', "line 3: has a broken cell"),
        ("a.csv", "id,type,body\n1,text,Once\n2,html,upon\n", "has no header"),
        ("a.tsv", "a\tb\n", "has no header.*data.columns.source=1"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1, -100]}', "nothing to predict"),
        ("a.txt", "a", "nothing to predict"),
        ("a.txt", "", "nothing to predict"),
        ("a.txt", '{"input_ids": [1, 2]}', "seems to hold rows"),
        ("a.txt.gz", gzip.compress(b"abc" * 99, mtime=0)[:-9], "damaged or cut short"),
        ("a.parquet", "text", "not a Parquet file"),
        ("a.bin", "ab", "has no a.idx"),
    ],
)
def test_a_bad_file_is_named(name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(name, content)


def test_tokens_are_made_once_and_again_when_the_file_or_the_cache_changes(monkeypatch, tmp_path):
    monkeypatch.setenv("POLYSHARD_CACHE", str(tmp_path / "cache"))
    read("a.txt", "abc")
    (ids,) = tmp_path.glob("cache/*/ids")
    written = ids.stat().st_mtime_ns
    assert learned(read("a.txt", seq_len=1)) == ["b", "c"]
    assert ids.stat().st_mtime_ns == written
    ids.write_bytes(b"")
    assert learned(read("a.txt")) == ["bc"]
    assert learned(read("a.txt", "abd")) == ["bd"]


def test_tables_that_could_be_misread():
    spanning = 'source\ttarget\n"I came.\ta\nI saw.\tb\nI left."\tc\n'
    assert learned(read("a.tsv", spanning, T5)) == ["a\1", "b\1", "c\1"]
    short = 'source\ttarget\tnote\na\t"say ""hi"""\tx\nb\tc\n'
    assert learned(read("a.tsv", short, T5)) == ['say "hi"\1', "c\1"]
    assert learned(read("a.csv", "text,labels\nab,positive")) == ["b\1"]
    assert learned(read("a.csv", "text\nab\nText")) == ["b\1ext\1"]
    with pytest.raises(ValueError, match="may be divided by any of"):
        read("a.csv", "Yes, sir;Ja, Herr\n", T5, columns={"source": 1, "target": 2})


@pytest.mark.parametrize("columns", [{"labels": "y"}, {"prompt": "question"}])
def test_a_renamed_column_that_would_go_unused_is_refused(columns):
    with pytest.raises(ValueError, match=r"line 1: data\.columns\.\w+ is"):
        read("a.jsonl", [{"input_ids": [1, 2], "labels": [1, 2], "question": "a"}], columns=columns)


def test_null_text_is_an_empty_row_and_a_cut_source_keeps_its_end():
    assert "1 empty row" in str(read("a.jsonl", [{"text": None}, {"text": "ab"}]))
    rows = [{"input_ids": [5, 6, 7, 1], "labels": [9]}]
    sample = read("a.jsonl", rows, T5, seq_len=3, overlong="truncate").sample(0, 0)
    assert sample.source.input_ids.tolist() == [5, 6, 1]
