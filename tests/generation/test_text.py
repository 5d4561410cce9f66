"""The text of a sample as it grows, and its stop strings."""

import numpy as np
import pytest

import polyshard
from polyshard.data.prompt_rows import Form
from polyshard.generation.decoding import Token
from polyshard.generation.settings import Generation
from polyshard.generation.text import Endings, GrowingText, Speller
from tests import chats

SPEC = polyshard.LlamaSpec(eos_token_id=None)


def _pieces(folder):
    """A tokenizer like LLaMA 2's, which drops a text's first space and falls back on bytes."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    pieces = ["▁", "a", "b", "x", "ab", "▁a", "▁ab", *(f"<0x{i:02X}>" for i in range(256))]
    merges = [("a", "b"), ("▁", "a"), ("▁", "ab")]
    made = Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, merges, byte_fallback=True))
    made.normalizer = normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    made.add_special_tokens(["<s>"])
    made.save(f"{folder}/tokenizer.json")
    return f"{folder}/tokenizer.json"


@pytest.fixture(scope="module", params=[_pieces, chats.write_tokenizer])
def tokenizer(request, tmp_path_factory):
    return polyshard.load_tokenizer(request.param(tmp_path_factory.mktemp("tokenizer")))


def test_only_a_chat_loses_the_space_that_it_begins_with(tmp_path):
    tokenizer = polyshard.load_tokenizer(_pieces(tmp_path))
    stops = Endings(tokenizer, SPEC, Generation(stop=[" ab"]), [Form.TEXT, Form.CHAT])
    (word,) = tokenizer.ids_of(" ab").tolist()
    assert [stops(Token(row, 0, word, 0.0, None)) for row in (0, 1)] == [True, False]


def test_a_sample_ends_at_the_token_that_completes_a_stop_string(tokenizer):
    random, parts, stopped = np.random.default_rng(0), [*"ab x鳥é\n", "<s>", "  "], 0
    for _ in range(150):
        ids = tokenizer.ids_of("".join(random.choice(parts, 25))).tolist()
        stop = ["".join(random.choice(parts[:7], size)) for size in random.integers(1, 4, 2)]
        stops = Endings(tokenizer, SPEC, Generation(stop=stop), [Form.TEXT])
        speller = stops.speller(0)
        texts = [tokenizer.decode(speller.context + ids[: i + 1])[1:] for i in range(len(ids))]
        end = next((i for i, text in enumerate(texts) if any(x in text for x in stop)), None)

        found = (i for i, x in enumerate(ids) if stops(Token(0, 0, x, 0.0, None)))
        assert next(found, None) == end
        if end is not None:
            stopped += 1
            text = texts[end][: min(texts[end].find(x) for x in stop if x in texts[end])]
            assert speller.text(ids[: end + 1]) == text
            assert text.startswith("".join(map(GrowingText(speller).add, ids[: end + 1])))
            assert not stops.texts
    assert 30 < stopped < 120


@pytest.mark.parametrize("text", ["ab 鳥", " ", "鳥", "<s>", None])
def test_a_token_costs_the_same_however_long_the_text(tokenizer, monkeypatch, text):
    ids = tokenizer.ids_of(text or "鳥").tolist()[: None if text else 1] * 300  # or invalid bytes
    ids += tokenizer.ids_of(" x").tolist()
    speller = Speller(tokenizer, SPEC, ["never"], Form.TEXT)
    whole, decode, sizes = speller.text(ids), tokenizer.decode, []
    monkeypatch.setattr(tokenizer, "decode", lambda ids: sizes.append(len(ids)) or decode(ids))
    assert "".join(map(GrowingText(speller).add, ids)) == whole
    assert max(sizes) <= 64
