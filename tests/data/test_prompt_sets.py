"""Prompts to train on: TRL's tokens, the columns that go with them, and the room after them."""

import datetime
import decimal
from pathlib import Path
from types import SimpleNamespace

import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.data.config import DataConfig
from polyshard.data.given_rows import as_files
from polyshard.data.reading import DataReader
from polyshard.data.row_kinds import ExtraColumns, Rows
from polyshard.training.config_file import read_config
from polyshard.training.run import Run
from tests import chats
from tests.chats import TOOLS, turns, write_rows

SPEC = polyshard.LlamaSpec(vocab_size=260, eos_token_id=chats.END, max_position_embeddings=2048)
ASKED = turns("q")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def tokenizer_folder(tmp_path_factory):
    return chats.write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def tokenizer(tokenizer_folder):
    return polyshard.load_tokenizer(tokenizer_folder)


def read(data, tokenizer, spec=SPEC, tools=(), answer_length=0, **keys):
    is_rows = isinstance(data, list) and isinstance(data[0], dict)
    config = DataConfig.parse(
        {"path": str(write_rows("rows.jsonl", data)) if is_rows else data} | keys
    )
    wanted = ExtraColumns(tools=tools, answer_length=answer_length)
    return DataReader(config, spec, tokenizer, rows=Rows.PROMPTS, wanted=wanted).for_training()


def samples(dataset):
    return list(dataset.in_order(0, len(dataset)))


def first(*arguments, **keys):
    return read(*arguments, **keys)[0].sample(0, 0)


def trl_ids(folder, prompt, tools=None):
    import transformers
    import trl

    trainer = SimpleNamespace(
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        _is_vlm=False,
        environment_factories=None,
        tools=tools,
        chat_template=None,
        chat_template_kwargs={},
    )
    return trl.GRPOTrainer._tokenize_prompts(trainer, [prompt])[0][0]


BESIDE = {
    "answer": 7,
    "solution": "s",
    "ground_truth": {"values": [1, 2.5, None]},
    "question": "q?",
    "problem": "p",
    "label": True,
    "text": "t",
    "source": "aops",
    "target": [3],
    "context": "the answer is 7",
    "input": "1 2",
    "system": "s",
    "tools": TOOLS,
    "messages": turns("other", "a"),
    "input_ids": [1, 2],
    "chosen": 1,
    "rejected": 0,
}


@pytest.mark.parametrize(
    "prompt",
    [
        "2 + 2 =",
        " <|im_start|>user\n",
        ASKED,
        [{"role": "system", "content": "be brief"}, *turns("q", "a", "r")],
        turns("q", "It is"),
    ],
)
def test_a_prompt_column_has_trls_tokens_and_leaves_the_other_columns_alone(
    tokenizer_folder, tokenizer, prompt
):
    dataset, _ = read([{"prompt": prompt, "completion": "c"} | BESIDE], tokenizer)
    (sample,) = samples(dataset)
    assert sample.input_ids.tolist() == trl_ids(tokenizer_folder, prompt)
    assert (sample.row.prompt, sample.row.columns) == (prompt, BESIDE)
    assert dataset.has_chats == sample.row.is_chat == isinstance(prompt, list)
    assert (sample.row.name, sample.target_count) == ("rows.jsonl, line 1", 0)


def test_a_rows_options_can_have_its_last_message_continued(tokenizer_folder, tokenizer):
    import transformers

    prompt, options = turns("q", "It is"), {"continue_final_message": True}
    sample = first([{"prompt": prompt, "chat_template_kwargs": options}], tokenizer)
    theirs = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    assert sample.input_ids.tolist() == theirs.apply_chat_template(prompt, **options)["input_ids"]


def test_the_template_gets_the_objectives_tools(tokenizer_folder, tokenizer):
    plain, told = (first([{"prompt": ASKED}], tokenizer, tools=tools) for tools in ((), TOOLS))
    assert told.input_ids.tolist() == trl_ids(tokenizer_folder, ASKED, TOOLS)
    assert len(told.input_ids) > len(plain.input_ids)
    assert told.row.options == {"tools": TOOLS}
    with pytest.raises(InputError, match="line 1: is plain text, and only a chat template"):
        read([{"prompt": "q"}], tokenizer, tools=TOOLS)


@pytest.mark.parametrize(
    ("row", "columns", "prompt"),
    [
        ({"question": "q", "answer": "a"}, {"prompt": "question"}, "q"),
        ({"problem": "q", "answer": "a"}, {"instruction": "problem"}, ASKED),
        ({"messages": turns("q", "a"), "problem": "p", "source": "s"}, {}, ASKED),
        ({"instruction": "q", "input": "i", "output": "a"}, {}, turns("q\n\ni")),
        ({"text": "q", "label": 1}, {}, "q"),
        ({"Task": "q", "context": "c"}, {"prompt": "task", "context": "context"}, "q\n\nc"),
    ],
)
def test_other_layouts_give_their_prompt_and_keep_every_column(tokenizer, row, columns, prompt):
    sample = first([row], tokenizer, columns=columns)
    assert (sample.row.prompt, sample.row.columns) == (prompt, row)
    encode = tokenizer.encode if isinstance(prompt, str) else tokenizer.encode_chat
    assert sample.input_ids.tolist() == encode(prompt)


def test_token_ids_need_no_tokenizer():
    sample = first([{"input_ids": [5], "attention_mask": [1], "label": 3}], None)
    assert sample.input_ids.tolist() == sample.row.prompt == [5]
    assert sample.row.columns == {"label": 3}


def test_an_encoder_reads_the_prompt_and_leaves_the_decoder_all_its_room(tokenizer):
    spec = polyshard.T5Spec(vocab_size=260, decoder_start_token_id=9)
    sample = first([{"source": "abc", "target": "d"}], tokenizer, spec, seq_len=6)
    assert sample.source.input_ids.tolist() == tokenizer.encode("abc")
    assert (sample.input_ids.tolist(), sample.row.room) == ([9], 6)


def test_cells_keep_the_types_of_their_format(tokenizer):
    import pyarrow.parquet

    cells = {
        "day": datetime.date(2020, 1, 2),
        "moment": datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.timezone.utc),
        "span": datetime.timedelta(days=1, microseconds=3),
        "raw": b"\xff\0",
        "price": decimal.Decimal("1.10"),
        "tests": [{"given": [1], "wanted": None}, {"given": [], "wanted": 0.5}],
        "Final Answer": 2**60,
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"prompt": ASKED} | cells]), "a.parquet")
    assert first("a.parquet", tokenizer).row.columns == cells
    Path("a.csv").write_text("prompt,answer ,note\nq,007,\n")
    assert first("a.csv", tokenizer).row.columns == {"answer": "007", "note": ""}
    Path("a.txt").write_text("one\ntwo\n")
    assert [x.row.prompt for x in samples(read("a.txt", tokenizer)[0])] == ["one", "two"]


def test_a_data_set_from_a_program_gives_the_cells_that_it_gives_to_trl(tokenizer):
    import datasets

    rows = [{"prompt": ASKED, "truth": {"text": "a"}}, {"prompt": ASKED, "truth": {"number": 1}}]
    given = datasets.Dataset.from_list(rows)
    with as_files({"path": given}, Path("rows")) as section:
        found = samples(read(section["path"], tokenizer)[0])
    assert [{"prompt": x.row.prompt, **x.row.columns} for x in found] == list(given)


def test_every_prompt_of_a_run_has_the_same_columns(tokenizer):
    paths = [str(write_rows(f"{name}.jsonl", [{"prompt": "q", name: 1}])) for name in "abc"]
    for weights in (None, [1, 3]):
        train, validation = read(paths[:2], tokenizer, weights=weights, validation=paths[2])
        found = [x.row.columns for x in samples(train) + samples(validation)]
        assert found == [dict.fromkeys("abc") | {name: 1} for name in "abc"]


def test_a_held_out_prompt_keeps_its_own_answer(tokenizer):
    rows = [{"prompt": "q" * i, "answer": i} for i in range(1, 9)]
    train, validation = map(samples, read(rows, tokenizer, validation_split=0.25))
    assert len(validation) == 2
    found = sorted((x.row.columns["answer"], x.row.prompt) for x in train + validation)
    assert found == [(row["answer"], row["prompt"]) for row in rows]


def test_the_digest_covers_the_columns_but_not_their_order(tokenizer):
    same, reordered, changed = (
        read([{"prompt": "q"} | cells], tokenizer)[0].digest
        for cells in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1, "b": 3})
    )
    assert same == reordered != changed


def test_room_is_what_the_prompt_leaves_of_seq_len():
    rows = [{"input_ids": [1] * length, "answer": "a"} for length in (2, 7, 8)]
    assert first(rows, None).row.room == 2046
    with pytest.raises(InputError, match=r"line 3: has a prompt of 8 tokens.*seq_len \(8\)"):
        read(rows, None, seq_len=8)
    dataset, _ = read(rows, None, seq_len=8, overlong="drop", answer_length=4)
    assert [x.row.room for x in samples(dataset)] == [6, 1]
    summary = str(dataset)
    assert "1 prompt(s) with no room" in summary
    assert "1 prompt(s) with room for fewer than 4 more tokens" in summary
    assert "the first prompt: 1 1\n    with the columns answer='a'" in summary


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"prompt": "q", "completions": []}, {}, "line 1: has a column called completions"),
        ({"prompt": "q", "log_metric": 1}, {}, "has a column called log_metric"),
        ({"prompts": "q"}, {}, "rename a column to prompt"),
        ({"problem": "p", "source": "s", "target": "t"}, {}, "in source or in problem"),
        ({"question": "q", "text": "t"}, {}, "in text or in question"),
        ({"question": "q", "answer": "a"}, {}, 'data.columns.prompt="NAME"'),
        ({"question": "q"}, {"columns": {"prompt": "task"}}, "no such column"),
        ({"prompt": None, "text": "t"}, {}, "has an empty prompt"),
        ({"input_ids": [260]}, {}, "token id"),
        ({"prompt": "q"}, {"pack": True}, "data.pack is true"),
        ({"prompt": "q"}, {"overlong": "truncate"}, "would cut off"),
    ],
)
def test_bad_prompts_are_refused(tokenizer, row, keys, message):
    with pytest.raises(InputError, match=message):
        read([row], tokenizer, **keys)


@pytest.mark.parametrize("objective", ["next-token", "dpo", "reward"])
def test_an_objective_that_needs_answers_names_the_one_for_prompts(objective):
    model = {"type": "gpt2", "n_embd": 8, "n_layer": 1, "n_head": 1}
    data = {
        "path": write_rows("rows.jsonl", [{"prompt": "q", "answer": "a"}]),
        "tokenizer": "bytes",
    }
    config = read_config({"model": model, "data": data, "train": {"objective": objective}}, [])
    with pytest.raises(InputError, match=r'has a prompt and no .*data.columns.*objective="grpo"'):
        Run.read(config)
