"""`polyshard generate --data`."""

import io
import json
import os
import signal
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

import polyshard
from tests import chats, oracle
from tests.chats import TOOLS, turns, write_rows
from tests.helpers import ONEFLOW_OR_TORCH, QUICK, cli, cli_here, command, long, refusal

ROWS = [
    {"messages": turns("a question", "its answer")},
    {"messages": turns("q"), "tools": TOOLS},
    {"messages": turns("q", "a", "r"), "system": "Be brief."},
    {"instruction": "q", "output": "a"},
    {"messages": turns("a question")},
]
SAMPLED = "--temperature=2", "--n=3", "--max-new-tokens=12", "--stop=e", "--logprobs"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = chats.write_model(tmp_path_factory.mktemp("model"), initializer_range=0.5)
    return chats.write_tokenizer(folder)


@pytest.fixture(autouse=True)
def rows(project):
    write_rows("rows.jsonl", ROWS)


@pytest.fixture
def generate(capsys):
    """Run the command here, and return its records."""

    def run(*flags):
        capsys.readouterr()
        cli_here("generate", *flags, "--json", "--device=cpu")
        out, run.log = capsys.readouterr()
        return list(map(json.loads, out.splitlines()))

    return run


def test_each_row_gets_transformers_tokens_and_log_probabilities(model, generate):
    import transformers

    tokenizer, theirs = transformers.AutoTokenizer.from_pretrained(model), oracle.load(model)
    system = {"role": "system", "content": "Be brief."}
    asked = [turns("a question"), turns("q"), [system, *turns("q", "a", "r")], turns("q")]
    prompts = [
        tokenizer.apply_chat_template(x, row.get("tools"), add_generation_prompt=True)["input_ids"]
        for x, row in zip([*asked, asked[0]], ROWS, strict=True)
    ]
    theirs.generation_config.eos_token_id = [chats.END, chats.CLOSE]
    records = generate(model, "--data=rows.jsonl", "--max-new-tokens=8", "--logprobs")
    greedy = oracle.greedy(theirs, prompts, 8)
    for row, (prompt, ids, record) in enumerate(zip(prompts, greedy, records, strict=True)):
        logits = oracle.call(theirs, input_ids=[prompt + ids]).logits[0, len(prompt) - 1 : -1]
        logprobs = logits.log_softmax(-1)[range(len(ids)), ids].tolist()
        assert record == {
            "row": row,
            "sample": 0,
            "ids": ids,
            "text": tokenizer.decode(ids, skip_special_tokens=True),
            "finish": "stop" if ids[-1] in (chats.END, chats.CLOSE) else "length",
            "logprobs": pytest.approx(logprobs, abs=1e-4),
        }
    assert (
        "the first prompt: <s><|open|>user\\na question<|close|><|open|>assistant" in generate.log
    )
    assert generate.log.splitlines()[-1].startswith("5 sample(s)")


def assert_same(records, expected):
    assert records == [x | {"logprobs": pytest.approx(x["logprobs"], abs=1e-4)} for x in expected]


def test_limits_on_memory_change_no_sample(model, generate):
    expected = generate(model, "--data=rows.jsonl", *SAMPLED)
    assert [(x["row"], x["sample"]) for x in expected] == list(np.ndindex(5, 3))
    assert len({str(x["ids"]) for x in expected}) == 15
    for flag in ("--batch-size=1", "--batch-size=4", "--cache-tokens=256"):
        assert_same(generate(model, "--data=rows.jsonl", *SAMPLED, flag), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (QUICK, "--dp=2 --batch-size=2"),
        long(ONEFLOW_OR_TORCH, "--pp=2 --batch-size=5"),
        long("torch", "--tp=2 --dp=2 --batch-size=1"),
    ],
)
def test_piped_rows_give_the_same_samples_on_several_ranks(model, generate, name, flags):
    options = *SAMPLED, *flags.split(), f"--backend={name}", "--json", "--device=cpu"
    done = cli("generate", model, "--data=-", *options, input=Path("rows.jsonl").read_text())
    assert done.returncode == 0, done.stderr
    records = list(map(json.loads, done.stdout.splitlines()))
    assert_same(records, generate(model, "--data=rows.jsonl", *SAMPLED))


@pytest.mark.slow
@pytest.mark.long
def test_divided_experts_give_the_same_samples(backend, saved, generate):
    write_rows("ids.jsonl", [{"input_ids": list(range(2, n))} for n in (3, 30, 9, 4, 20)])
    flags = saved("mixtral"), "--data=ids.jsonl", "--temperature=1", "--n=2", "--logprobs"
    layout = "--dp=2", "--ep=2", "--batch-size=3", f"--backend={backend}"
    done = cli("generate", *flags, *layout, "--json", "--device=cpu")
    assert done.returncode == 0, done.stderr
    assert_same(list(map(json.loads, done.stdout.splitlines())), generate(*flags))


@pytest.mark.parametrize("flags", [[], ["--chat"], ["--chat", "--system=s"]])
def test_a_line_of_a_file_is_answered_as_a_typed_prompt(model, generate, monkeypatch, flags):
    expected = generate(model, "--prompt=one", "--prompt=two", *SAMPLED, *flags)
    Path("prompts.txt").write_text("one\ntwo\n")
    assert generate(model, "--data=prompts.txt", *SAMPLED, *flags) == expected
    for piped, *more in ([b"one\ntwo\n"], [b"id;q\n1;one\n2;two\n", "--column=prompt=q"]):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
        assert generate(model, "--data=-", *SAMPLED, *flags, *more) == expected


def test_a_repeated_file_is_answered_again_and_a_folder_gives_one_split(model, generate):
    Path("set").mkdir()
    for split in ("train", "test"):
        write_rows(f"set/{split}.jsonl", [{"prompt": f"{split}</s>"}])
    records = generate(model, "--data=set", "--data=set", "--max-new-tokens=1")
    assert [x["row"] for x in records] == [0, 1]
    assert "only one is read" in generate.log
    assert "(--split-special-tokens keeps" in generate.log


def test_without_json_only_the_texts_are_printed(model, generate, capsys):
    flags = "--temperature=2", "--n=2", "--stop=e", "--device=cpu"
    for prompts in ("--data=rows.jsonl", "--prompt=a"):
        texts = [x["text"] for x in generate(model, prompts, *flags)]
        cli_here("generate", model, prompts, *flags)
        assert capsys.readouterr().out == "".join(f"{text}\n" for text in texts)


def test_ids_need_no_tokenizer(saved, generate):
    prompts, source = [[5, 9, 2], [8]], saved("t5-odd")
    write_rows("ids.jsonl", [{"input_ids": ids, "labels": [4, 1]} for ids in prompts])
    np.array([5, 9, 2, 1, 8], "<u2").tofile("ids.bin")  # 1 is the end token
    table = struct.pack("<2i2q3q", 4, 1, 0, 8, 0, 1, 2)
    Path("ids.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 2, 3) + table)
    records = generate(source, "--data=ids.jsonl", "--data=ids.bin", "--max-new-tokens=4")
    expected = oracle.greedy(oracle.load(source), prompts, 4) * 2
    assert [(x["row"], x["ids"], x["text"]) for x in records] == [
        (row, ids, None) for row, ids in enumerate(expected)
    ]


def _train(model, **data):
    config = {"model": {"from": model}, "data": data, "train": {"steps": 1, "batch_size": 1}}
    polyshard.train(config | {"out": "run", "device": "cpu"})


def test_a_run_reads_rows_as_it_did_in_training(model, generate):
    rows = [{"q": "one</s>", "a": "b", "context": "notes"}]
    other = {"q": "two", "a": "b", "role": "s"}  # which makes all rows chats
    columns = {"prompt": "q", "completion": "a", "context": "", "system": "role"}
    _train(model, path=[*rows, other], columns=columns, split_special_tokens=True)
    Path("a.txt").write_text("one</s>")
    expected = generate("run", "--data=a.txt", "--chat", *SAMPLED)
    for row in (rows[0], {"q": "one</s>", "context": "notes"}, {"prompt": "one</s>"}):
        assert generate("run", "--data", write_rows("a.jsonl", [row]), *SAMPLED) == expected
        assert "user\\none</s><|close|>" in generate.log
    assert generate("run", "--prompt=one</s>", "--chat", *SAMPLED) != expected  # a special token
    with pytest.raises(ValueError, match="set --column system=system"):
        generate("run", "--data", write_rows("a.jsonl", [{"q": "one", "system": "s"}]))


def test_a_run_that_may_have_learned_text_or_chats_is_told_which(model, generate):
    _train(
        model,
        path=[
            write_rows("chats.jsonl", ROWS[:1]),
            write_rows("a.jsonl", [{"prompt": "q", "completion": "a"}]),
        ],
    )
    with pytest.raises(ValueError, match="add --chat, or for text set --column text=NAME"):
        generate("run", "--data=a.jsonl")
    for flag, shown in (("--chat", "<s><|open|>user"), ("--column=text=prompt", "<s>q\n")):
        generate("run", "--data=a.jsonl", "--max-new-tokens=1", flag)
        assert f"the first prompt: {shown}" in generate.log


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"text": "a" * 2048}, "", "the prompt at a.jsonl, line 2 is 2049"),
        ({"text": "a" * 2040}, "--max-new-tokens=9", "a.jsonl, line 2 takes 2041"),
        ({"text": "a" * 99}, "--cache-tokens=96", "a.jsonl, line 2"),
        ({"question": "q"}, "", "line 2: has no prompt, messages"),
        ({"question": "q"}, "", "as with --column prompt=NAME"),
        ({"text": "a"}, "--data=", "--data is empty"),
        ({"input_ids": [1]}, "--chat", "line 2: has token ids"),
        ({"input_ids": [1]}, "--system=s", "line 2: has token ids"),
        ({"text": "a"}, "--column=text=body", "--column text is 'body', and there is no"),
        ({"text": "a"}, "--prompt=a", "keep one"),
        ({"text": "a"}, "--logprobs", "add --json"),
    ],
)
def test_a_mistake_is_refused_before_any_rank_starts(model, capsys, row, flags, message):
    write_rows("a.jsonl", [{"text": "a"}, row])
    assert message in refusal(capsys, "generate", model, "--data=a.jsonl", "--tp=2", *flags.split())


@pytest.mark.parametrize(
    ("content", "flag", "message"),
    [
        ("", "--chat", "standard input has no rows"),
        ('{"prompt": "a", "system": "s"}', "--system=t", "has its own"),
        ("id,body\n1,a\n", "--chat", "standard input may be a table or lines of text"),
        ("Text, please, about cats\nb\n", "--chat", "may be a table"),
        ("Input\nOutput\n", "--chat", "may be a table"),
        ("a\n\nb", "--chat", "standard input, line 2: is blank"),
    ],
)
def test_a_mistake_in_a_pipe_names_it(model, capsys, monkeypatch, content, flag, message):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    assert message in refusal(capsys, "generate", model, "--data=-", flag)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "dp"),
    [(signal.SIGPIPE, 2), long(signal.SIGPIPE, 1), long(signal.SIGINT, 2), (signal.SIGINT, 1)],
)
def test_a_reader_that_leaves_or_an_interrupt_ends_it_quietly(model, number, dp):
    Path("many.txt").write_text("".join(f"{i}\n" for i in range(5000)))
    Path("temporary").mkdir()
    flags = "--data=many.txt", "--json", "--logprobs", f"--dp={dp}", f"--backend={QUICK}"
    with subprocess.Popen(
        command("generate", model, *flags, "--batch-size=4", "--device=cpu"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(Path("temporary").resolve())},
    ) as process:
        lines = [process.stdout.readline()]
        if number == signal.SIGINT:
            process.send_signal(number)
            lines += process.stdout.readlines()
        process.stdout.close()
        log = process.stderr.read().decode()
    assert process.returncode == 128 + number
    assert "error" not in log.lower(), log
    assert [json.loads(line)["row"] for line in lines] == list(range(len(lines)))
    assert len(lines) < 5000
    assert not list(Path("temporary").glob("polyshard-*"))
