"""`polyshard.sample`, and what it shares with `polyshard.generate`."""

import json
import pickle
import shutil

import numpy as np
import pytest

import polyshard
from tests import chats, oracle
from tests.chats import TOOLS, turns
from tests.helpers import one_backend

PROMPTS = [[5, 9, 2, 30], [8]]
SAMPLED = {"max_new_tokens": 6, "temperature": 1.0, "end_tokens": []}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = chats.write_model(tmp_path_factory.mktemp("model"), initializer_range=0.5)
    return chats.write_tokenizer(folder)


@pytest.fixture(scope="module")
def model(source):
    return polyshard.load(source, polyshard.init("torch", device="cpu"))


def test_a_record_has_its_place_its_text_and_transformers_log_probabilities(model, source):
    import transformers

    tokenizer, theirs = transformers.AutoTokenizer.from_pretrained(source), oracle.load(source)
    seen = [[] for _ in range(6)]
    options = SAMPLED | {"seed": 3, "on_token": lambda index, token: seen[index].append(token)}
    records = polyshard.sample(model, PROMPTS, n=3, logprobs=True, **options)
    assert [(x.row, x["sample"]) for x in records] == [(i, j) for i in (0, 1) for j in (0, 1, 2)]
    repeats = [prompt for prompt in PROMPTS for _ in range(3)]
    assert [x.ids for x in records] == seen == polyshard.generate(model, repeats, **SAMPLED, seed=3)
    for prompt, record in zip(repeats, records, strict=True):
        logits = oracle.call(theirs, input_ids=[prompt + record.ids]).logits[0, -7:-1].detach()
        expected = logits.log_softmax(-1)[range(6), record.ids]
        np.testing.assert_allclose(record.logprobs, expected, atol=1e-4)
        assert record.text == tokenizer.decode(record.ids, skip_special_tokens=True)
        assert record.finish == "length"
    assert json.loads(json.dumps(records)) == pickle.loads(pickle.dumps(records)) == records


def test_strings_chats_and_rows_are_prompts(model, source):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    chat = tokenizer.apply_chat_template(turns("q"), add_generation_prompt=True)["input_ids"]
    with_tools = tokenizer.apply_chat_template(turns("q"), TOOLS, add_generation_prompt=True)
    prompts = ["ab", turns("q"), [7, 8], {"messages": turns("q", "a"), "tools": TOOLS}]
    prompts += [{"input_ids": np.array([7, 8, 9]), "labels": [-100, -100, 9]}]
    ids = [tokenizer.encode("ab"), chat, [7, 8], with_tools["input_ids"], [7, 8]]
    records = polyshard.sample(model, prompts, max_new_tokens=4)
    assert [x.ids for x in records] == oracle.greedy(oracle.load(source), ids, 4)
    assert records[0].logprobs is None


@pytest.mark.parametrize(("token", "ended"), [(chats.END, [1, 2, 3]), (chats.CLOSE, [3])])
def test_a_sample_does_not_depend_on_the_forms_of_other_prompts(model, tmp_path, token, ended):
    chats.write_tokenizer(chats.write_model(tmp_path, initializer_range=0.5, eos_token_id=0))
    stored = {"eos_token_id": 0, "forced_eos_token_id": token}
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))
    model = polyshard.load(tmp_path, model.mesh)
    prompts = [[7, 8], "\n", {"prompt": "q"}, turns("q")]
    records = polyshard.sample(model, prompts, max_new_tokens=3)
    assert [x.row for x in records if x.finish == "stop"] == ended
    for prompt, record in zip(prompts, records, strict=True):
        assert polyshard.sample(model, [prompt], max_new_tokens=3) == [record | {"row": 0}]


def test_a_model_keeps_the_tokenizer_of_a_source_that_is_gone(source, tmp_path, model):
    copy = polyshard.load(shutil.copytree(source, tmp_path / "copy"), model.mesh)
    shutil.rmtree(tmp_path / "copy")
    assert polyshard.sample(copy, ["a"]) == polyshard.sample(model, ["a"])


def _with_stop(mesh, source, stop):
    options = {"n": 4, "temperature": 3.0, "seed": 0, "max_new_tokens": 24, "logprobs": True}
    return polyshard.sample(polyshard.load(source, mesh), [stop[0]], stop=stop, **options)


@pytest.mark.layouts("tp=1", "dp=2", "pp=2")
@pytest.mark.one_backend
def test_a_stop_string_ends_only_its_own_sample(ranks, layout, source, model):
    stop = ["e", "t", "7", "<|open|>"]
    options = {"n": 4, "temperature": 3.0, "seed": 0, "max_new_tokens": 24}
    whole = polyshard.sample(model, [stop[0]], **options)
    for records in ranks.run(layout, _with_stop, source, stop):
        assert {x.finish for x in records} == {"stop", "length"}
        for record, other in zip(records, whole, strict=True):
            ends = (i for i, x in enumerate(other.ids, 1) if x in (*b"et7", chats.OPEN))
            assert record.ids == other.ids[: next(ends, None)]
            assert len(record.logprobs) == len(record.ids)
            assert other.text.startswith(record.text)
            assert not set(stop) & set(record.text)


def test_a_stop_string_may_spell_a_special_token(source, model):
    options = {"temperature": 50.0, "seed": 0, "max_new_tokens": 99, "n": 8}
    records = polyshard.sample(model, PROMPTS[:1], stop="<|open|>", end_tokens=[], **options)
    assert records == polyshard.sample(model, PROMPTS[:1], end_tokens=[chats.OPEN], **options)
    assert any(x.finish == "stop" for x in records)


def _unseeded_calls(mesh, source):
    model = polyshard.load(source, mesh)
    first = polyshard.generate(model, PROMPTS, **SAMPLED)
    polyshard.generate(model, PROMPTS, max_new_tokens=1)  # neither of these two counts
    seeded = [polyshard.generate(model, PROMPTS, **SAMPLED, seed=i) for i in range(3)]
    second = [x.ids for x in polyshard.sample(model, PROMPTS, **SAMPLED)]
    return [first, second, polyshard.generate(model, PROMPTS, **SAMPLED)], seeded


@pytest.mark.layouts("tp=1", *map(one_backend, ["tp=2", "pp=2,dp=2"]))
def test_each_call_without_a_seed_draws_new_samples(ranks, layout, saved, model):
    alone = polyshard.load(saved("llama"), model.mesh)
    expected = [polyshard.generate(alone, PROMPTS, **SAMPLED) for _ in range(3)]
    for calls, seeded in ranks.run(layout, _unseeded_calls, saved("llama")):
        assert calls == expected
        assert calls[0] == seeded[0]
        assert len(set(map(str, calls + seeded))) == 5


def test_without_a_tokenizer_there_is_no_text(saved, model):
    bare = polyshard.load(saved("llama"), model.mesh)
    assert polyshard.sample(bare, PROMPTS, **SAMPLED)[0].text is None
    for prompts, options in ((["a"], {}), (PROMPTS, {"stop": ["a"]})):
        with pytest.raises(ValueError, match="give the tokenizer"):
            polyshard.sample(bare, prompts, **options)
    (record,) = polyshard.sample(bare, ["\5"], tokenizer=polyshard.load_tokenizer("bytes"))
    assert record.text == bytes(x for x in record.ids if x != 1).decode()


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (turns("q"), {}, "give each chat as a list"),
        ([[1], {"question": "q"}], {}, "^prompt 2: has no .*rename a column to prompt$"),
        (["a", ""], {}, "^prompt 2: has an empty prompt"),
        (["a"], {"n": 2}, "use polyshard.sample"),
        (["a"], {"temprature": 1.0}, "did you mean 'temperature'"),
        (["a"], {"logprob": True}, "no keyword 'logprob'(?!.*logprobs)"),
        (["a"], {"stop": [""]}, "it should have at least 1 character"),
        (["a"], {"stop": ["a</s>"]}, "as a stop string of its own"),
        (["a"], {"tokenizer": "bytes"}, "give one from polyshard.load_tokenizer"),
    ],
)
def test_a_mistake_is_refused(model, prompts, options, message):
    with pytest.raises(ValueError, match=message):
        polyshard.generate(model, prompts, **options)
