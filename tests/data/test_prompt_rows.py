"""Any row is read as the prompt that training puts before its last answer."""

import gzip
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import polyshard
from polyshard.core.batch.sample import IGNORE
from polyshard.data.config import DataConfig
from polyshard.data.prompt_files import prompt_rows
from polyshard.data.prompt_rows import PromptReader
from polyshard.data.reading import DataReader
from tests import chats
from tests.chats import CALL, START, TOOLS, turns, write_rows

SPEC = polyshard.LlamaSpec(vocab_size=260, eos_token_id=chats.END)
SYSTEM = {"role": "system", "content": "s"}
ASKED, ANSWERS = turns("q"), {"chosen": "yes", "rejected": "no"}
CALLED = [
    *ASKED,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "7"},
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """Ours and transformers' of one folder."""
    import transformers

    folder = chats.write_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    return polyshard.load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)


def read(data, tokenizer, spec=SPEC, columns=None, **options):
    path = Path(write_rows("rows.jsonl", data) if isinstance(data, list) else data)
    rows = partial(
        prompt_rows,
        renames=columns or {},
        end_tokens=spec.end_tokens,
        as_chats="as_chats" in options,
    )
    return [x.ids.tolist() for x in PromptReader(spec, tokenizer, **options).prompts([path], rows)]


def templated(theirs, messages, **options):
    return theirs.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": ASKED}, ASKED),
        ({"messages": turns("q", "a")}, ASKED),
        ({"messages": turns("q", "a", "r")}, turns("q", "a", "r")),
        ({"messages": turns("q", "a", "r", "b"), "system": "s"}, [SYSTEM, *turns("q", "a", "r")]),
        ({"messages": turns("q", "a", "r"), "input": "i"}, turns("q", "a", "r\n\ni")),
        ({"messages": turns("q", "a", "r", "b"), "input": "i"}, turns("q", "a", "r\n\ni")),
        ({"messages": turns("q", None)}, ASKED),
        ({"prompt": "q", "completion": turns("", None)[1:]}, ASKED),
        ({"messages": CALLED, "tools": TOOLS}, CALLED),
        ({"messages": [*CALLED, turns("", "a")[1]], "tools": TOOLS}, CALLED),
        ({"messages": [SYSTEM, turns("", "a")[1]]}, [SYSTEM]),
        ({"conversations": [{"from": role, "value": "q"} for role in ("human", "gpt")]}, ASKED),
        ({"prompt": ASKED, "answer": 7}, ASKED),
        ({"prompt": "q", "completion": turns("", "a")[1:]}, ASKED),
        ({"prompt": "q", "system": "s"}, [SYSTEM, *ASKED]),
        ({"instruction": "q", "input": "i", "output": "a", "text": "q i a"}, turns("q\n\ni")),
        ({"instruction": "r", "history": [["q", "a"]]}, turns("q", "a", "r")),
        ({"instruction": "q", "output": ["yes", "no"]}, ASKED),
        ({"query": "q", "response": "a", "rejected_response": "b"}, ASKED),
        ({"prompt": ASKED} | ANSWERS, ASKED),
        ({"messages": turns("q", "yes")} | ANSWERS, ASKED),
        ({"messages": turns("q", "yes"), "rejected_response": "no"}, ASKED),
        ({"chosen": turns("q", "yes"), "rejected": turns("q", "no")}, ASKED),
        ({"input": {"messages": ASKED, "tools": TOOLS}}, ASKED),
        ({"input": ASKED, "preferred_output": "a", "non_preferred_output": "b"}, ASKED),
    ],
)
def test_a_chat_is_transformers_prompt_for_its_last_answer(tokenizers, row, messages):
    ours, theirs = tokenizers
    tools = TOOLS if "stock" in json.dumps(row) else None
    assert read([row], ours) == [templated(theirs, messages, tools=tools)]


@pytest.mark.parametrize(
    ("row", "ids"),
    [
        ({"text": "ab", "source": "a book", "label": 1}, [START, *b"ab"]),
        ({"prompt": "ab", "text": "an answer"}, [START, *b"ab"]),
        ({"prompt": "<s>ab", "completion": "c"}, [START, *b"ab"]),
        ({"text": "\n"}, [START, *b"\n"]),
        ({"prompt": "ab", "completion": 42}, [START, *b"ab"]),
        ({"prompt": "ab", "completion": ["c", "d"]}, [START, *b"ab"]),
        ({"source": "ab", "target": None}, [START, *b"ab"]),
        ({"prompt": "ab"} | ANSWERS, [START, *b"ab"]),
        ({"chosen": "ab yes", "rejected": "ab no"}, [START, *b"ab"]),
        ({"input_ids": [5, 6, 7]}, [5, 6, 7]),
        ({"input_ids": [5, 6, 7], "labels": [5, 6, 7]}, [5, 6, 7]),
        ({"input_ids": [5, 6, 7, 8, 9], "labels": [IGNORE, 6, IGNORE, 8, IGNORE]}, [5, 6, 7]),
        ({"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1]}, [5]),
        ({"chosen_ids": [5, 6, 7], "rejected_ids": [5, 6, 8, 9]}, [5, 6]),
    ],
)
def test_text_and_ids_lose_their_answer(tokenizers, row, ids):
    assert read([row], tokenizers[0]) == [ids]


def test_text_is_a_chat_among_chats_and_when_asked(tokenizers):
    ours, theirs = tokenizers
    plain, with_system = templated(theirs, ASKED), templated(theirs, [SYSTEM, *ASKED])
    assert read([{"prompt": "q"}, {"messages": ASKED}], ours) == [plain] * 2
    assert read([{"prompt": "q"}, {"text": "q"}], ours, as_chats=True) == [plain] * 2
    rows = [{"text": "q"}, {"messages": ASKED}, {"messages": ASKED, "system": "t"}]
    own = templated(theirs, [SYSTEM | {"content": "t"}, *ASKED])
    assert read(rows, ours, as_chats=True, system="s") == [with_system, with_system, own]
    assert read([{"text": "q", "system": "t"}], ours, as_chats=True, system="s") == [own]


OLD_TEMPLATE = "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>{% endfor %}"


@pytest.mark.parametrize(
    ("tokenizer", "row"),
    [
        # GPT-2 has one token for an empty line at the end of a text, and two before a word.
        pytest.param(
            "distilbert/distilgpt2", {"instruction": "q", "output": "a"}, marks=pytest.mark.slow
        ),
        (OLD_TEMPLATE, {"messages": turns("q", "a")}),
        (chats.TEMPLATE, {"prompt": "q", "context": "c", "completion": "a"}),
    ],
)
def test_a_prompt_is_what_training_puts_before_the_targets(tokenizer, row):
    source = chats.write_tokenizer(template=tokenizer) if "{" in tokenizer else tokenizer
    tokenizer = polyshard.load_tokenizer(source)
    spec = SPEC.model_copy(update={"vocab_size": tokenizer.vocab_size})
    (ids,) = read([row], tokenizer, spec)
    config = DataConfig.parse({"path": "rows.jsonl"})
    trained = DataReader(config, spec, tokenizer).read(config.path).sample(0, 0)
    assert ids == trained.input_ids[: np.argmax(trained.targets != IGNORE) + 1].tolist()


@pytest.mark.slow
def test_whole_texts_are_cut_between_tokens():
    tokenizer = polyshard.load_tokenizer("distilbert/distilgpt2")
    spec = SPEC.model_copy(update={"vocab_size": tokenizer.vocab_size})
    row = {"chosen": "The sky is blue", "rejected": "The sky is black"}
    assert read([row], tokenizer, spec) == [tokenizer.encode("The sky is")]


def test_a_text_is_encoded_as_in_transformers_and_a_prompt_as_in_training():
    tokenizer = polyshard.load_tokenizer("bytes")
    tokenizer.edges = [], [1]
    assert read([{"text": "a"}, {"prompt": "a"}], tokenizer) == [[97, 1], [97]]
    tokenizer = polyshard.load_tokenizer(chats.write_tokenizer(template=OLD_TEMPLATE))
    assert read([{"text": "q"}], tokenizer, as_chats=True) == [tokenizer.encode_chat(ASKED)]


def test_an_encoder_reads_the_source_with_its_closing_token():
    spec = polyshard.T5Spec(vocab_size=260)
    tokenizer = polyshard.load_tokenizer("bytes")
    tokenizer.edges = [], [1]
    rows = [{"source": "a", "target": "b"}, {"text": "a"}, {"input_ids": [97, 1], "labels": [5]}]
    assert read(rows, tokenizer, spec) == [[97, 1]] * 3


def test_every_type_of_file_gives_the_same_prompts():
    from pyarrow import Table, parquet

    texts = ["a, b", " é"]
    Path("a.txt").write_bytes("a, b\r\n é\r\n\r\n".encode("utf-16"))
    Path("a.txt.gz").write_bytes(gzip.compress("\n".join(texts).encode()))
    Path("a.csv").write_text('id,Prompt\n1,"a, b"\n2, é\n,\n', "utf-8")
    Path("a.json").write_text(json.dumps([{"prompt": text} for text in texts], indent=1))
    parquet.write_table(
        Table.from_pydict({"prompt": texts, "completion": ["c", None]}), "a.parquet"
    )
    for path in Path().iterdir():
        assert read(path, polyshard.load_tokenizer("bytes")) == [list(x.encode()) for x in texts]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "a\n\nb\n", "a.txt, line 2: is blank"),
        ("a.txt", '{"prompt": "a"}\n', "give its name the extension .jsonl"),
        ("a.csv", 'prompt\na\n""\nb\n', "a.csv, line 3: has only empty cells"),
        ("a.csv", "prompt\na\n\nb\n", "a.csv, line 3: has only empty cells"),
        ("a.csv", "a\ninput\nb\n", "a.csv, line 1: has no prompt.* lines above the header"),
        ("a.csv", "id,prompt\n1,a\n2,\n", "a.csv, line 3: has an empty prompt"),
        ("a.csv", "question\na\n", "a.csv, line 1: has no prompt.* data.columns.prompt=1"),
        ("a.json", '{"source": "web", "rows": [{"prompt": "a"}]}', "has its rows nested in rows"),
    ],
)
def test_a_file_whose_rows_would_be_miscounted_is_refused(tokenizers, name, content, message):
    Path(name).write_text(content)
    with pytest.raises(ValueError, match=message):
        read(name, tokenizers[0])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": ""}, "has an empty prompt"),
        ({"prompt": None, "completion": "a"}, "has an empty prompt"),
        ({"prompt": "", "system": "s"}, "has an empty prompt"),
        ({"instruction": "", "output": "a"}, "has an empty prompt"),
        ({"messages": []}, "has an empty prompt"),
        ({"messages": turns("", "a")}, "has an empty prompt"),
        ({"question": "q"}, 'rename a column to prompt, as with data.columns.prompt="NAME"'),
        ({"problem": "q", "source": "a contest"}, "may be in source or in problem"),
        ({"text": "", "source": "a book"}, "may be in source or in text"),
        ({"input_ids": [5, 260]}, "token id 260 is outside"),
        ({"input_ids": [5, 6], "seq_lengths": [1, 1]}, "has packed documents"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(tokenizers, row, message):
    with pytest.raises(ValueError, match=f"^rows.jsonl, line 2: .*{message}"):
        read([{"prompt": "a"}, row], tokenizers[0])


def test_a_template_that_leaves_out_the_tools_is_refused():
    tokenizer = polyshard.load_tokenizer(chats.write_tokenizer(template=OLD_TEMPLATE))
    with pytest.raises(ValueError, match=r"line 1: .* leaves out the tools"):
        read([{"messages": ASKED, "tools": TOOLS}], tokenizer)
