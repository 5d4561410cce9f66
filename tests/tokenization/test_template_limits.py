"""A chat template gives transformers' text, and one that would never finish is refused."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import polyshard
from polyshard.tokenization.chat import Chat, budget, sandbox
from tests import chats
from tests.chats import TEMPLATE, TOOLS, turns
from tests.data.test_chats import PLAIN, PUBLISHED, SYSTEM, WITH_A_CALL, prepared, published
from tests.helpers import refusal

pytestmark = pytest.mark.usefixtures("project")

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def repeated(first, step):
    return (
        f"{{% set ns = namespace(x={first}) %}}{{% for _ in range(99) %}}"
        f"{{% set ns.x = {step} %}}{{% endfor %}}{{{{ ns.x }}}}"
    )


ENDLESS = {
    "loops": LOOPS,
    "filtered loops": LOOPS.replace("b in range(99999)", "b in range(99999) if b < 0"),
    "filters": "{% for a in range(99999) %}{{ range(99999) | select('none') | list }}{% endfor %}",
    "output": "{% for a in range(99999) %}" + "x" * 9999 + "{% endfor %}",
    "macros": "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}",
    "recursion": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "product": "{{ 'x' * 10**9 }}",
    "list product": "{{ (10**9 * [0]) | length }}",
    "power": "{{ 9**(9**9) }}",
    "squares": repeated(3, "ns.x * ns.x"),
    "sums": repeated("'x'", "ns.x + ns.x"),
    "concatenation": repeated("'x'", "ns.x ~ ns.x"),
    "shared lists": repeated("'x'", "[ns.x, ns.x]"),
    "shared namespaces": repeated("'x'", "namespace(a=ns.x, b=ns.x)"),
    "replace": repeated("'xx'", "ns.x.replace('x', ns.x)"),
    "join": "{{ range(5000) | map('string') | join('x' * 99999) }}",
    "center": "{{ 'x' | center(1000000000) }}",
    "ljust": "{{ 'x'.ljust(10**9) }}",
    "indent": "{{ [[1]] | tojson(indent=10**9) }}",
    "percent": "{{ '%1000000000s' % 'x' }}",
    "format": "{{ '{:>{}}'.format('x', 10**9) }}",
    "lipsum": "{{ lipsum(10**8) }}",
    "batch": "{{ [1] | batch(10**9, 0) | list }}",
    "sum of lists": "{% for a in range(99) %}{{ ([[1]] * 25000) | sum(start=[]) }}{% endfor %}",
    "wordwrap": "{{ ('x' * 900000) | wordwrap(1) }}",
    "arguments": "{% macro f() %}{{ varargs | length }}{% endmacro %}"
    + "{{ f(*'x' * 900000) }}" * 3,
    "key": "{{ {}[['x' * 900000] * 9999].x }}",
    "source": "x" * 1_000_001,
    "expressions": "{{ 1 }}" * 30_000,
}


def render(template, messages=PLAIN, **options):
    return Chat("the model", {"default": template}, SPECIAL).render(messages, options)


@pytest.fixture
def budgets(monkeypatch):
    """Return the budget of each rendering."""
    made = []

    def record(*args):
        made.append(budget.Budget(*args))
        return made[-1]

    monkeypatch.setattr(sandbox, "Budget", record)
    return made


@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_template_is_refused_at_a_limit_on_any_thread(name):
    with (
        ThreadPoolExecutor(1) as pool,
        pytest.raises(ValueError, match=r"the limit of .*data\.chat_template"),
    ):
        pool.submit(render, ENDLESS[name]).result()


@pytest.mark.parametrize("name", ["product", "join", "center", "indent", "percent", "format"])
def test_a_huge_text_is_refused_before_it_is_made(name):
    render(TEMPLATE)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="the limit of"):
            render(ENDLESS[name])
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_long_chat_does_not_delay_the_refusal(budgets):
    cubic = "{% for a in messages %}" * 3 + "{% endfor %}" * 3
    with pytest.raises(ValueError, match="steps"):
        render(cubic, turns(*"ab" * 2000))
    assert sum(each.steps for each in budgets) < 6_000_000


def test_a_refused_template_is_not_tried_in_other_forms(budgets):
    with pytest.raises(ValueError, match=r"a\.jsonl, line 1: .* the limit of"):
        prepared([{"messages": WITH_A_CALL}], ENDLESS["product"] + TEMPLATE)
    assert len(budgets) == 1


def test_each_command_refuses_and_another_template_works(capsys):
    chats.write_tokenizer(chats.write_model(), ENDLESS["power"] + TEMPLATE)
    chats.write_rows("a.jsonl", [{"messages": PLAIN}])
    for command in (
        ["train", "model.from=base", "data.path=a.jsonl"],
        ["eval", "base", "--data=a.jsonl"],
        ["generate", "base", "--chat", "--prompt=a"],
    ):
        assert "the limit of 4,096 bits" in refusal(capsys, *command)
    Path("own.jinja").write_text(TEMPLATE)
    assert polyshard.evaluate("base", "a.jsonl", chat_template="own.jinja", device="cpu")["loss"]


QUICK = ["qwen3", "gptoss_training", "gemma4", "llama3_1", "deepseek_r1_distill_training"]
OTHERS = sorted({path.stem for path in PUBLISHED.glob("*.jinja")} - {*QUICK})


@pytest.mark.parametrize("name", QUICK + [pytest.param(x, marks=pytest.mark.long) for x in OTHERS])
def test_a_published_template_gives_the_text_and_the_tags_of_transformers(name):
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import render_jinja_template

    template = published(name)
    for messages, tools in ([SYSTEM, *PLAIN], None), (PLAIN, None), (WITH_A_CALL, TOOLS):
        try:
            texts, spans = render_jinja_template(
                [messages], tools, None, template, return_assistant_tokens_mask=True, **SPECIAL
            )
        except (TemplateError, TypeError):
            with pytest.raises(ValueError, match="failed"):
                render(template, messages, tools=tools)
        else:
            assert render(template, messages, tools=tools) == (texts[0], spans[0])


def test_options_mean_what_they_do_to_transformers():
    def stock(part: str):
        """Counts a part.

        Args:
            part: Its name.
        """

    tokenizer = polyshard.load_tokenizer(chats.write_tokenizer())
    for options in ({"tools": [stock]}, {"continue_final_message": True}):
        right = tokenizer.auto.apply_chat_template(PLAIN, tokenize=False, **options)
        assert tokenizer.chat.render(PLAIN, options)[0] == right


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "qwen3"])
def test_long_chats_stay_far_below_the_limits(name, budgets):
    text = "word " * 1_000_000
    for messages in (WITH_A_CALL[:1] + WITH_A_CALL[1:3] * 200, turns(text, text)):
        render(published(name), messages, tools=TOOLS)
        (used := budgets[-1])._scale()
        assert used.steps < used.most_steps / 2
        assert used.characters < used.most_characters / 2
