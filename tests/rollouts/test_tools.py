"""Episodes with tools are TRL's, their results have no loss, and no layout changes them."""

import asyncio
import json
import re
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError, StepFailed
from polyshard.rollouts.tools import schemas_of
from polyshard.training.config import RunConfig
from polyshard.training.run import Run
from polyshard.users_code import function_of, named
from polyshard_conformance.checks import assert_close
from tests import chats
from tests.helpers import long, merge
from tests.rollouts import calling_model
from tests.rollouts.calling_model import ROWS, TRAIN, noted, ours, settings

pytestmark = calling_model.needs_parser
GENERATIONS = TRAIN["num_generations"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return calling_model.write_model(tmp_path_factory.mktemp("caller") / "model")


@pytest.fixture(scope="module")
def alone(source, tmp_path_factory):
    """The metrics, gradients, scored completions and calls of a run in one process."""
    folder = tmp_path_factory.mktemp("alone")
    figures, grads = ours(polyshard.init("torch", device="cpu"), settings(source, folder))
    return figures, merge([grads]), noted(folder, "scored"), noted(folder, "calls")


def replayed_by_trl(source, folder, completions):
    """Run TRL's loop of tools, in which the model writes the turns of `completions`."""
    import datasets
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.response_template = trl.chat_template_utils.qwen3_template
    code = settings(source, folder)["train"]
    longest, end = TRAIN["max_completion_length"], tokenizer.eos_token_id
    prompts = [list(row["prompt"]) for row in ROWS for _ in range(GENERATIONS)]
    peer = trl.GRPOTrainer(
        model=source,
        processing_class=tokenizer,
        reward_funcs=function_of(code["rewards"][0]),
        tools=[function_of(code["tools"][0])],
        args=trl.GRPOConfig(
            f"{folder}/trl", use_cpu=True, bf16=False, max_completion_length=longest
        ),
        train_dataset=datasets.Dataset.from_list(ROWS),
    )
    starts = peer._tokenize_prompts(prompts)[0]
    wholes = [start + ids for start, ids in zip(starts, completions, strict=True)]

    def write_turns(contexts, *others, **more):
        left, turns = iter(wholes), []
        for context in contexts:  # which come in the order of their episodes
            whole = next(x for x in left if x[: len(context)] == context and x != context)
            rest = whole[len(context) :]
            turns.append(rest[: rest.index(end) + 1] if end in rest else rest)
        return turns, None

    peer._generate_single_turn = write_turns
    peer._sync_tool_dicts = [{"add": peer.tools[0]}] * len(prompts)
    peer._async_tool_dicts = [{}] * len(prompts)
    peer.model.train()
    starts, ids, masks, messages, *_ = peer._generate(prompts)
    return starts, ids, masks, messages, {k: x[0] for k, x in peer._metrics["train"].items()}


def test_the_episodes_are_trls_and_the_results_have_no_loss(source, alone, tmp_path):
    import torch
    import transformers

    figures, grads, scored, _ = alone
    _, ids, messages = map(list, zip(*scored[: len(ROWS) * GENERATIONS], strict=True))
    starts, their_ids, masks, their_messages, metrics = replayed_by_trl(source, tmp_path, ids)
    assert (ids, messages) == (their_ids, their_messages)
    assert_close({name: figures[0][name] for name in metrics}, metrics)
    assert 0 < metrics["tools/failure_frequency"] < 1

    # The episodes have every kind of turn.
    said = json.dumps(messages)
    for text in ('"44"', "not found", "missing 1 required", "unsupported operand"):
        assert text in said
    assert any("arguments" in m["content"] for x in messages for m in x if m["role"] != "tool")
    assert any(len(m.get("tool_calls", ())) > 1 for x in messages for m in x)
    assert any("tool_calls" in x[-1] for x in messages)  # whose results did not fit
    assert {1, 3, 5} <= set(map(len, messages))

    reward = function_of(f"{tmp_path}/code.py:answered")
    rewards = np.reshape(reward(starts, their_messages, ids), [-1, GENERATIONS])
    leads = (rewards - rewards.mean(1)[:, None]) / (rewards.std(1, ddof=1)[:, None] + 1e-4)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float64)
    for start, own, mask, lead in zip(starts, ids, masks, leads.flat, strict=True):
        logits = model(torch.tensor([start + own])).logits[0, len(start) - 1 : -1]
        log_probs = logits.log_softmax(-1)[range(len(own)), own]
        (-lead * (log_probs * torch.tensor(mask)).sum() / sum(map(sum, masks))).backward()
    assert_close(grads, {name: x.grad.numpy() for name, x in model.named_parameters()})


@pytest.mark.sampled
@pytest.mark.layouts("tp=1", "tp=2", "dp=2", long("pp=2,dp=2"), "cp=2")
def test_every_layout_makes_the_same_calls_once_each(ranks, layout, source, alone, tmp_path):
    figures, grads = zip(*ranks.run(layout, ours, settings(source, tmp_path)), strict=True)
    for name, expected in zip(("scored", "calls"), alone[2:], strict=True):
        assert sorted(map(str, noted(tmp_path, name))) == sorted(map(str, expected))
    assert all(each == figures[0] for each in figures)
    for step, expected in zip(figures[0], alone[0], strict=True):
        assert_close(step, expected)
    assert_close(merge(grads), alone[1])


def test_async_tools_from_python_run_together(source, alone, tmp_path):
    running, most = [], []

    async def add(a: int, b: int) -> int:
        """Adds two numbers.

        Args:
            a: The first.
            b: The second.
        """
        running.append(a)
        await asyncio.sleep(0.05)
        most.append(len(running))
        running.pop()
        return a + b

    add.__qualname__ = "add"  # which the error for a missing argument shows
    ours(polyshard.init("torch", device="cpu"), settings(source, tmp_path, tools=[add]))
    assert noted(tmp_path, "scored") == alone[2]
    assert len(most) == len(alone[3])
    assert max(most) > 2


def _with_a_tool_that_hangs(mesh, values):
    def add(a: int, b: int) -> int:
        """Adds two numbers.

        Args:
            a: The first.
            b: The second.
        """
        time.sleep(600 if mesh.batch_group.rank else 0)
        return a + b

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mesh.backend, "job", replace(mesh.backend.job, timeout=1))
        with pytest.raises(StepFailed) as caught:
            ours(mesh, values | {"train": values["train"] | {"tools": [add]}})
    return str(caught.value)


@pytest.mark.one_backend
@pytest.mark.layouts("pp=2,dp=2")
def test_a_tool_that_never_returns_fails_the_step_on_every_rank(ranks, layout, source, tmp_path):
    [message] = set(ranks.run(layout, _with_a_tool_that_hangs, settings(source, tmp_path)))
    assert re.match(r"the tool add, called for \S*prompts.jsonl.*3, had not returned", message)


def test_the_schemas_are_those_of_transformers(tmp_path):
    from transformers.utils import get_json_schema

    [tool] = settings("", tmp_path)["train"]["tools"]
    assert schemas_of([tool]) == [get_json_schema(function_of(tool))]


def no_docstring(a: int):
    return a


def no_type(a):
    """Returns its argument.

    Args:
        a: Anything.
    """


def no_meaning(a: int):
    """Returns its argument."""


def now():
    """Tells the time."""


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        ([no_docstring], "no_docstring.*has no docstring.*Args:"),
        ([no_type], "no_type.*missing a type hint"),
        ([no_meaning], "no description for the argument 'a'"),
        ([now, now], "two functions named now"),
    ],
)
def test_a_tool_that_cannot_be_described_is_refused(tools, words):
    with pytest.raises(InputError, match=words):
        schemas_of(named("tools", tools))


def test_a_run_that_could_not_use_its_tools_is_refused_before_it_starts(source, tmp_path):
    def refusal(values):
        with pytest.raises(InputError) as caught:
            Run.read(RunConfig.parse(values))
        return str(caught.value)

    assert "is plain text" in refusal(settings(source, tmp_path, [{"prompt": "2 + 3?"}]))
    values = settings(source, tmp_path)
    t5 = {"type": "t5", "d_model": 16, "d_kv": 4, "d_ff": 24, "num_heads": 4, "num_layers": 1}
    data = values["data"] | {"tokenizer": source}
    assert "t5 is an encoder-decoder" in refusal(values | {"model": t5, "data": data})
    (path := tmp_path / "plain.jinja").write_text(
        calling_model.TEMPLATE.partition("{% endif %}")[2]
    )
    data = values["data"] | {"chat_template": str(path)}
    assert "does not show them to the model" in refusal(values | {"data": data})
    path.write_text(chats.TEMPLATE)
    assert "has no call in the manner" in refusal(values | {"data": data})


def test_eval_calls_the_tools_that_it_is_given_again(source, tmp_path):
    values = settings(source, tmp_path, steps=1) | {"device": "cpu", "backend": "torch"}
    last, train, held_out = polyshard.train(values), values["train"], values["data"]["validation"]
    measure = partial(polyshard.evaluate, values["out"], held_out, device="cpu", backend="torch")
    with pytest.raises(InputError, match=r"as with: --tool \S+code.py:add"):
        measure(rewards=train["rewards"])
    found = measure(rewards=train["rewards"], tools=train["tools"])
    assert found["tools/call_frequency"] == last["val_tools/call_frequency"] > 0
    assert found["reward"] == last["val_reward"]
