"""A row means the same in every layout, for every objective, and however its file was saved."""

import json
from pathlib import Path

import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.data.columns import OtherKindOfRows
from polyshard.data.config import DataConfig
from polyshard.data.reading import DataReader
from polyshard.data.row_kinds import Rows
from polyshard.data.rows import printed
from polyshard.training.config_file import read_config
from polyshard.training.run import Run
from tests import chats
from tests.chats import CALL, TOOLS, turns
from tests.data.test_chats import SPEC
from tests.data.test_data import BYTES, DECODER, T5, listed
from tests.data.test_preferences import answer, by_trl, documents, sharegpt

pytestmark = pytest.mark.usefixtures("project")

SYSTEM = [{"role": "system", "content": "Be brief."}]
EARLIER, ASKED = turns("Nuts?", "None left."), turns("Count them.\n\nbolts")
YES, NO = answer("Nine."), answer("No idea.")
CALLING = [{"role": "assistant", "tool_calls": [CALL]}]
SHARED = {"system": "Be brief.", "history": [["Nuts?", "None left."]], "tools": TOOLS}
PAIR = {"chosen": "Nine.", "rejected": "No idea."}
OPENAI = {"preferred_output": YES, "non_preferred_output": NO}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    template = "{{ mood }}" + chats.TEMPLATE  # so that chat_template_kwargs shows
    return polyshard.load_tokenizer(chats.write_tokenizer(tmp_path_factory.mktemp("t"), template))


def is_pair(row):
    return any("rejected" in key or "preferred" in key for key in row) or isinstance(
        row.get("output"), list
    )


def kind_of(row):
    return Rows.PAIRS if is_pair(row) else Rows.EXAMPLES


def read(rows, tokenizer, spec=SPEC, path=None, kind=None, **settings):
    """Return the data set of `rows`, written as JSONL unless they have been saved to `path`."""
    config = DataConfig.parse({"path": path or chats.write_rows("a.jsonl", rows), **settings})
    return DataReader(config, spec, tokenizer, rows=kind or kind_of(rows[0])).for_training()[0]


def as_chat(row, prompt, **more):
    """Return the plainest row with that prompt, for the objective that reads `row`."""
    if is_pair(row):
        return {"prompt": prompt, "chosen": YES, "rejected": NO, **more}
    return {"messages": prompt + YES, **more}


REQUEST = turns("Count them.")
LAYOUTS = {
    "messages": {"messages": REQUEST + YES},
    "ShareGPT": {"conversations": sharegpt(REQUEST + YES)},
    "exchanges": {"conversation": [{"human": "Count them.", "assistant": "Nine."}]},
    "prompt": {"prompt": "Count them.", "completion": "Nine."},
    "prompt of turns": {"prompt": REQUEST, "completion": YES},
    "source": {"source": "Count them.", "target": "Nine."},
    "Alpaca": {"instruction": "Count them.", "output": "Nine."},
    "Dolly": {"instruction": "Count them.", "response": "Nine."},
    "query": {"query": "Count them.", "response": "Nine."},
    "text pair": {"prompt": "Count them.", **PAIR},
    "chat pair": {"prompt": REQUEST, "chosen": YES, "rejected": NO},
    "whole pair": {"chosen": REQUEST + YES, "rejected": REQUEST + NO},
    "Alpaca pair": {"instruction": "Count them.", **PAIR},
    "ranked": {"instruction": "Count them.", "output": ["Nine.", "No idea."]},
    "ShareGPT pair": {
        "conversations": sharegpt(REQUEST),
        "chosen": sharegpt(YES)[0],
        "rejected": sharegpt(NO)[0],
    },
    "OpenAI": {"input": {"messages": REQUEST, "tools": [], "parallel_tool_calls": True}, **OPENAI},
    "rejected_response": {"messages": REQUEST + YES, "rejected_response": "No idea."},
    "rejected_messages": {"messages": REQUEST + YES, "rejected_messages": REQUEST + NO},
    "rejected turn": {"messages": REQUEST + YES, "rejected_messages": NO},
    "query pair": {"query": "Count them.", "response": "Nine.", "rejected_response": "No idea."},
}
PLAIN = ("prompt", "source", "text pair")


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_is_the_same_chat_with_the_same_columns(name, tokenizer):
    row, options = LAYOUTS[name], {"chat_template_kwargs": {"mood": "calm"}}
    if name not in PLAIN:
        assert read([row], tokenizer).digest == read([as_chat(row, REQUEST)], tokenizer).digest
    detail = {"context" if "input" in row else "input": "bolts"}
    dataset = read([row | SHARED | options | detail], tokenizer)
    prompt = SYSTEM + EARLIER + ASKED
    expected = as_chat(row, prompt, tools=TOOLS, **options)
    assert dataset.digest == read([expected], tokenizer).digest
    text = tokenizer.auto.apply_chat_template(prompt + YES, TOOLS, mood="calm")["input_ids"]
    assert listed(dataset)[0][: len(text)] == text


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (
            {"input": {"messages": ASKED, "tools": TOOLS}, **OPENAI},
            {"prompt": "input", "chosen": "preferred_output", "rejected": "non_preferred_output"},
        ),
        ({"input": {"messages": ASKED, "tools": TOOLS}, **OPENAI}, {}),
        ({"instruction": "", "input": "Count them.\n\nbolts", "tools": TOOLS, **PAIR}, {}),
        ({"messages": ASKED + NO, "tools": TOOLS, **PAIR}, {}),
    ],
)
def test_other_projects_pairs_have_trls_tokens(row, columns, tokenizer):
    expected = by_trl([as_chat(row, ASKED, tools=json.dumps(TOOLS))], tokenizer.auto)
    assert documents(read([row], tokenizer, columns=columns)) == expected


def test_an_instruction_that_is_named_as_the_prompt_is_still_a_chat(tokenizer):
    row = LAYOUTS["Alpaca pair"] | {"input": "bolts"}
    dataset = read([row], tokenizer, columns={"prompt": "instruction"})
    assert dataset.digest == read([as_chat(row, ASKED)], tokenizer).digest


def test_calls_and_results_as_ms_swift_writes_them(tokenizer):
    call = {"role": "tool_call", "content": json.dumps(CALL["function"])}
    given = [*answer("Looking."), call, call, {"role": "tool_response", "content": "9"}]
    meant = [answer("Looking.")[0] | {"tool_calls": [CALL, CALL]}, {"role": "tool", "content": "9"}]
    for more in ({}, {"rejected_response": "No idea."}):
        row = {"messages": REQUEST + given + YES, **more}
        expected = as_chat(row, REQUEST + meant)
        assert read([row], tokenizer).digest == read([expected], tokenizer).digest


@pytest.mark.parametrize("name", LAYOUTS)
def test_rows_for_the_other_objective_are_named_as_such(name, tokenizer):
    row = LAYOUTS[name]
    if not is_pair(row):
        with pytest.raises(OtherKindOfRows, match="has no chosen and no rejected"):
            read([row], tokenizer, kind=Rows.PAIRS)
    elif "messages" in row or "query" in row:  # the chosen chat is an example too
        expected = read([LAYOUTS["messages"]], tokenizer).digest
        assert read([row], tokenizer, kind=Rows.EXAMPLES).digest == expected
    else:
        with pytest.raises(OtherKindOfRows, match="has chosen and rejected answers"):
            read([row], tokenizer, kind=Rows.EXAMPLES)


def test_a_run_names_the_objective_that_reads_its_rows():
    path = chats.write_rows("a.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    config = read_config(
        None, ["model.type=gpt2", f"data.path={path}", "data.tokenizer=bytes", "out=run"]
    )
    with pytest.raises(InputError, match=r'set train\.objective="dpo"'):
        Run.read(config)


def as_text(rows):
    return [{k: x if isinstance(x, str) else json.dumps(x) for k, x in row.items()} for row in rows]


def saved(rows):
    """Return the paths of the rows as each kind of program saves them."""
    import datasets
    import pandas

    frame = pandas.DataFrame(rows)
    frame.to_csv("frame.csv")
    frame.to_csv("frame.tsv", sep="\t", index=False, encoding="utf-16", lineterminator="\r\n")
    frame.to_json("frame.jsonl", orient="records", lines=True)
    chats.write_rows("nan.jsonl", frame.to_dict("records"))
    frame.to_parquet("frame.parquet")
    pandas.read_parquet("frame.parquet").to_csv("arrays.csv", index=False)
    pandas.read_csv("arrays.csv").to_parquet("printed.parquet")
    texts = pandas.DataFrame(as_text(rows))
    texts.to_csv("excel.csv", sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    loaded = datasets.Dataset.from_json(chats.write_rows("b.jsonl", rows), cache_dir="loaded")
    loaded.to_csv("loaded.csv")
    return [path.name for path in Path().iterdir() if path.stem in SAVED]


SAVED = ("frame", "nan", "arrays", "printed", "excel", "loaded")
ODD = turns('It\'s "odd" \\ [x]...\n\té\u200b\U0001f600 ' * 4, "{'a': None} array(", "And?")
RESULT = [{"role": "tool", "content": "9"}]
TABLES = {
    "chats": [
        {"messages": ODD + CALLING + RESULT + YES, "tools": TOOLS},
        {"messages": REQUEST + YES, "system": "Be brief.", "chat_template_kwargs": {"mood": "ok"}},
    ],
    "completions": [
        {"prompt": sharegpt(ODD), "completion": sharegpt(YES)},
        {"prompt": sharegpt(REQUEST), "completion": sharegpt(NO), "history": SHARED["history"] * 2},
    ],
    "several layouts": [
        LAYOUTS["Alpaca"],
        LAYOUTS["ShareGPT"],
        LAYOUTS["Alpaca"] | {"input": "bolts", "history": []},
    ],
    "some with system": [LAYOUTS["text pair"], LAYOUTS["text pair"] | {"system": "Be brief."}],
    "whole pairs": [{"chosen": ODD + YES, "rejected": ODD + CALLING}, LAYOUTS["whole pair"]],
    "OpenAI": [{"input": {"messages": ODD, "tools": TOOLS}, **OPENAI}, LAYOUTS["OpenAI"]],
    "ShareGPT pairs": [LAYOUTS["ShareGPT pair"]],
    "ms-swift": [LAYOUTS["rejected_response"], LAYOUTS["rejected_messages"]],
    "ranked": [LAYOUTS["ranked"] | {"history": SHARED["history"]}, LAYOUTS["ranked"]],
    "ids": [{"input_ids": [5, 60, 200], "labels": [-100, 60, 7]}, {"input_ids": [*range(99)]}],
}


@pytest.mark.parametrize("name", TABLES)
def test_rows_as_pandas_datasets_and_spreadsheets_save_them(name, tokenizer):
    rows = TABLES[name]
    expected = read(rows, tokenizer).digest
    found = {p: read(rows, tokenizer, path=p).digest for p in saved(rows) if Path(p).is_file()}
    assert len(found) == 9
    assert found == dict.fromkeys(found, expected)


def test_a_list_that_was_printed_in_part_is_refused(tokenizer):
    import numpy
    import pandas

    many = str(numpy.array(turns(*["a"] * 1002)))
    shown = pandas.Series([ODD]).to_string(index=False)[:60] + "..."
    roleless = str([{"content": "Count them.", "role": "user"}])[:20] + "..."
    for text in (many, shown, roleless, str(ODD)[:-9], json.dumps(ODD)[:-9]):
        for row in (
            {"messages": text},
            {"prompt": text, "completion": "a"},
            {"prompt": text} | PAIR,
        ):
            with pytest.raises(InputError, match=r"line 1: \w+ is .* cut short; save"):
                read([row], tokenizer)
    with pytest.raises(InputError, match=r"input_ids is .* cut short"):
        read([{"input_ids": str(numpy.zeros(1001, int))}], tokenizer)


def test_a_printed_list_has_limits(tokenizer, monkeypatch):
    for text in ("[" * 9999 + "]" * 9999, "['a', " + "[" * 9999 + "]" * 10_000):
        with pytest.raises(InputError, match="nests deeper than the limit of"):
            read([{"messages": text}], tokenizer)
    monkeypatch.setattr(printed, "LONGEST", 50)
    with pytest.raises(InputError, match=r"over 50 characters .* json\.dumps"):
        read([{"messages": str(ODD)}], tokenizer)
    assert len(read([{"messages": json.dumps(ODD)}], tokenizer)) == 1


@pytest.mark.parametrize(
    "text",
    [
        "[{'from': 'Paris', 'value': 3}]",
        '[{"role": "admin", "content": "x"}]',
        "[{'role': 'user', 'name': 'Al'}]",
        "[{'role': 'user', 'content': 'Hi'}] is how it goes, as in [1]",
        '[{"role": "user", "content": question}]',
        '{"role": "assistant", "content": "Hi"}',
        '[{"content": "a", "page": 1}]',
        "['a' 'b']",
        "[1, 2, ...]",
        "nan",
    ],
)
def test_text_that_looks_a_little_like_messages_stays_text(text, tokenizer):
    dataset = read([{"prompt": "Write it: ", "completion": text}], tokenizer)
    assert tokenizer.auto.decode(listed(dataset)[0]) == f"<s>Write it: {text}</s>"


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize(
    "other", [{"system": "Be brief."}, {"system": None}, {"tools": TOOLS}, "turns", "messages"]
)
def test_one_file_is_read_in_one_way(name, other, tokenizer):
    row = LAYOUTS[name]
    if other == "turns":
        other = LAYOUTS["chat pair" if is_pair(row) else "prompt of turns"]
    elif other == "messages":
        other = LAYOUTS["whole pair" if is_pair(row) else "messages"]
    else:
        other = row | other
    expected = listed(read([as_chat(row, REQUEST)], tokenizer))[0]
    assert listed(read([row, other], tokenizer))[0] == expected
    assert listed(read([other, row], tokenizer))[1] == expected


@pytest.mark.parametrize("name", PLAIN)
def test_text_with_nothing_for_a_template_stays_text(name, tokenizer):
    row = LAYOUTS[name]
    empty = {"tools": [], "history": None, "input": "", "context": {"id": 1}}
    dataset = read([row, row | empty], tokenizer)
    for ids in listed(dataset):
        assert tokenizer.auto.decode(ids).startswith("<s>Count them.Nine.</s>")
    assert "columns ignored: 'context'" in str(dataset)


@pytest.mark.parametrize("name", ["prompt", "text pair"])
def test_shards_are_read_in_one_way(name, tokenizer):
    row = LAYOUTS[name]
    rows = [row, row | {"sys": "Be brief."}, row]
    for i, each in enumerate(rows):
        chats.write_rows(f"shard-{i}.jsonl", [each])
    config = DataConfig(path="shard-*.jsonl", columns={"system": "sys"})
    chat = [as_chat(row, prompt) for prompt in (REQUEST, SYSTEM + REQUEST, REQUEST)]
    dataset, _ = DataReader(config, SPEC, tokenizer, rows=kind_of(row)).for_training()
    assert dataset.digest == read(chat, tokenizer).digest
    with pytest.raises(InputError, match=r"data\.columns\.system is 'syst', and there is no such"):
        read(rows, tokenizer, columns={"system": "syst"})


@pytest.mark.parametrize("name", ["prompt", "text pair"])
def test_validation_rows_are_chats_if_the_training_rows_are(name, tokenizer):
    row = LAYOUTS[name]
    held = chats.write_rows("held.jsonl", [row])
    for first, same in ((row | {"system": "Be brief."}, as_chat(row, REQUEST)), (row, row)):
        config = DataConfig(path=chats.write_rows("first.jsonl", [first]), validation=held)
        _, validation = DataReader(config, SPEC, tokenizer, rows=kind_of(row)).for_training()
        assert validation.digest == read([same], tokenizer).digest


def test_columns_from_which_a_prompt_was_made_are_not_added_again(tokenizer):
    made_from = SHARED | {"input": "bolts", "instruction": "Count them."}
    messages = SYSTEM + EARLIER + ASKED
    text = tokenizer.auto.apply_chat_template(messages, TOOLS, tokenize=False)
    for row in (
        {"messages": messages + YES, "tools": TOOLS},
        {"prompt": text, "completion": "Nine."},
        {"prompt": text, **PAIR},
        {"chosen": text + "Nine.", "rejected": text + "Ten."},
    ):
        expected = read([row, row], tokenizer).digest
        assert read([row | made_from, row | {"system": ""}], tokenizer).digest == expected


def test_a_detail_that_is_only_part_of_a_word_is_added():
    row = {"prompt": "Spell it.", "input": "t", "completion": "T"}
    assert bytes(listed(read([row], BYTES, DECODER))[0]) == b"Spell it.\n\ntT\1"


@pytest.mark.parametrize(
    ("row", "column", "spec", "message"),
    [
        ({"messages": SYSTEM + REQUEST + YES}, {"system": "Be kind."}, SPEC, "the system message"),
        (as_chat(PAIR, SYSTEM + REQUEST), {"system": "Be kind."}, SPEC, "its system column is"),
        ({"messages": YES}, {"context": "bolts"}, SPEC, "no user's turn"),
        (LAYOUTS["prompt"], {"history": "Asthma."}, SPEC, "history is 'Asthma.'"),
        (LAYOUTS["prompt"], {"tools": ["hammer"]}, SPEC, "its JSON schema"),
        (LAYOUTS["prompt"], {"system": 3}, SPEC, "system is 3"),
        (LAYOUTS["Alpaca"], {"history": SHARED["history"]}, DECODER, r"data\.chat_template"),
        (LAYOUTS["text pair"], {"tools": TOOLS}, DECODER, r"data\.chat_template"),
        (LAYOUTS["source"], {"history": SHARED["history"]}, T5, "write it into the prompt"),
    ],
)
def test_a_column_with_no_place_is_refused_and_can_be_left_out(
    row, column, spec, message, tokenizer
):
    tokenizer, (name,) = tokenizer if spec is SPEC else BYTES, column
    with pytest.raises(InputError, match=rf'line 1: .*{message}.*set data\.columns\.{name}=""'):
        read([row | column], tokenizer, spec)
    dataset = read([row | column], tokenizer, spec, columns={name: ""})
    assert f"columns ignored: {name!r}" in str(dataset)
    assert dataset.digest == read([row], tokenizer, spec).digest


@pytest.mark.parametrize("name", [*PLAIN, "Alpaca", "Alpaca pair", "query", "query pair"])
def test_without_a_template_the_system_text_comes_first(name):
    row = LAYOUTS[name] | {"system": "Be brief.", "context": "bolts", "history": []}
    prompt, gap = b"Be brief.\n\nCount them.\n\nbolts", b"" if name in PLAIN else b"\n\n"
    assert bytes(listed(read([row], BYTES, DECODER))[0]).startswith(prompt + gap + b"Nine.\1")
    source = read([row], BYTES, T5).sample(0, 0).source
    assert bytes(source.input_ids[: source.lengths[0]].tolist()) == prompt


def test_a_column_beside_a_pair_that_holds_no_turns_is_no_prompt(tokenizer):
    pair = LAYOUTS["whole pair"]
    capybara = pair | {"conversation": [{"input": "Count them.", "output": "Nine."}]}
    assert read([capybara], tokenizer).digest == read([pair], tokenizer).digest


def test_a_context_of_messages_is_ignored_in_a_table_too(tokenizer):
    import pandas

    row = LAYOUTS["chat pair"]
    pandas.DataFrame([row | {"context": EARLIER}]).to_csv("a.csv")
    assert read([row], tokenizer, path="a.csv").digest == read([row], tokenizer).digest


def test_an_error_in_a_later_row_has_only_its_own_place(tokenizer):
    row = LAYOUTS["prompt"]
    with pytest.raises(InputError, match=r"^\S*a\.jsonl, line 2: completion is 4"):
        read([row, row | {"completion": 4}], tokenizer)
