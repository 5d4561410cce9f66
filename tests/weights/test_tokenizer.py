import json
from pydoc_data.topics import topics

import pytest

import polyshard
from tests.helpers import read_spec
from tests.weights.test_huggingface import edited

TURNS = [{"role": "user", "content": "Où?"}, {"role": "assistant", "content": "Ici."}] * 2


@pytest.mark.slow
def test_a_published_chat_template_gives_transformers_ids():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference = transformers.AutoTokenizer.from_pretrained(name)
    expected = reference.apply_chat_template(TURNS[:3], add_generation_prompt=True)["input_ids"]
    assert polyshard.load_tokenizer(name).encode_chat(TURNS[:3]) == expected


def render_chat(folder, messages):
    (folder / "tokenizer.json").write_bytes(
        polyshard.load_tokenizer("bytes").files["tokenizer.json"]
    )
    tokenizer = polyshard.load_tokenizer(folder)
    return bytes(tokenizer.encode_chat(messages)).decode()


TEMPLATE = """{{ bos_token }}
  {% for m in messages %}
    {% if loop.index > 2 %}{% break %}{% endif %}
{% generation %}{{ m.content | tojson }}{% endgeneration %}
  {% endfor %}"""


@pytest.mark.parametrize("where", ["file", "key", "list"])
def test_a_template_is_found_wherever_transformers_saves_it(tmp_path, where):
    named = [{"name": "tools", "template": ""}, {"name": "default", "template": TEMPLATE}]
    stored = {"file": "outdated", "key": TEMPLATE, "list": named}[where]
    config = {"chat_template": stored, "bos_token": {"content": "<s>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    if where == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    assert render_chat(tmp_path, TURNS) == '<s>\n"Où?""Ici."'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_missing_or_failing_template_is_named(tmp_path, template, message):
    if template:
        (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=message):
        render_chat(tmp_path, TURNS)


def test_end_tokens_come_from_the_generation_config(saved, tmp_path):
    folder = edited(saved, tmp_path, "llama")
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 9]}')
    assert read_spec(folder).eos_token_id == [1, 9]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "google-t5/t5-small"]
)
def test_a_long_text_in_pieces_gives_the_whole_texts_ids(name, monkeypatch):
    monkeypatch.setattr("polyshard.weights.tokenizer._PIECE", 997)
    tokenizer, text = polyshard.load_tokenizer(name), "\n".join(topics.values())[:100_000] + "日本 "
    assert tokenizer.encode(text) == tokenizer.auto.encode(text)
