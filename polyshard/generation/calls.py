"""`polyshard.generate` and `polyshard.sample`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

from polyshard.core.backend import Array, Tensor
from polyshard.core.errors import InputError, suggest
from polyshard.core.parallel.agreement import check_same
from polyshard.core.random import addressed
from polyshard.generation.decoding import stream
from polyshard.generation.given_prompts import is_token_ids, read_prompts
from polyshard.generation.records import Record, Records
from polyshard.generation.settings import Generation
from polyshard.generation.text import Speller, StopStrings, check_stop
from polyshard.models.interface.model import Model
from polyshard.tokenization.tokenizer import Tokenizer
from polyshard.weights.loading import with_answer_ends

_OWN_KEYWORDS = ("tokenizer", "on_token", "encoder_hidden_states")


def generate(model: Model, prompts: Iterable[Any], **keywords: Any) -> list[list[int]]:
    """Return the new ids of each prompt, up to and with its end token. It is greedy by default.

    Every rank passes the same prompts, unpadded, and gets all the results; replicas divide the
    work. A prompt is a list of ids, or else a string, a list of messages or a row of data. An
    encoder-decoder's prompts are its sources.

    - `temperature`, `top_k`, `top_p` and `min_p` each turn sampling on. Without a `seed`, each
      call on a model draws new samples.
    - `max_new_tokens`, `end_tokens` and the strings in `stop` end a sample.
    - `repetition_penalty` and `stop` replace the model's stored settings of those names, and
      `generation_config=False` ignores all of its settings.
    - `batch_size`, `cache_tokens` and `prefill_chunk` limit the memory, and change no sample.
    - `tokenizer` is by default that of the model's source.
    - `on_token(index, id)` is called as each token is picked, with the index of its result.
    - `encoder_hidden_states` has a [length, width] a prompt, for a GPT-2 with cross-attention.
    """
    if only_of_records := sorted(keywords.keys() & {"n", "logprobs"}):
        raise InputError(f"generate has no keyword {only_of_records[0]!r}; use polyshard.sample")
    return [record.ids for record in _call("generate", model, prompts, **keywords)]


def sample(
    model: Model, prompts: Iterable[Any], *, n: int = 1, logprobs: bool = False, **keywords: Any
) -> list[Record]:
    """Return a record of each of the `n` samples of each prompt, in the order of the prompts.

    The prompts and the other keywords are those of `generate`. A record is a dict whose keys are
    also attributes: `row`, `sample`, `ids`, `text`, `finish` and `logprobs`.
    """
    return _call("sample", model, prompts, n=n, logprobs=logprobs, **keywords)


def _call(
    name: str,
    model: Model,
    prompts: Iterable[Any],
    /,
    *,
    tokenizer: Tokenizer | None = None,
    on_token: Callable[[int, int], None] | None = None,
    encoder_hidden_states: Sequence[Tensor] | None = None,
    **keywords: Any,
) -> list[Record]:
    """Do the work of the function called `name`. Only `sample` gives its records a text."""
    if not isinstance(model, Model):
        raise InputError(f"{name} takes a model from polyshard.load or build; use this one's own")
    if not isinstance(tokenizer, Tokenizer | None):
        raise InputError(
            f"tokenizer is a {type(tokenizer).__name__}; give one from polyshard.load_tokenizer"
        )
    if isinstance(prompts, str | Mapping):
        raise InputError(
            f"prompts is a {type(prompts).__name__}; give a list of lists of token ids, or a list "
            "of strings, chats or rows"
        )
    prompts, settings = list(prompts), _settings(name, model, keywords)
    has_text, wants_text = not all(map(is_token_ids, prompts)), name == "sample"
    if tokenizer is None and model.source_tokenizer and (has_text or wants_text or settings.stop):
        tokenizer = model.source_tokenizer.opened
    arrays, has_chats = read_prompts(model, prompts, tokenizer)

    spec = model.spec
    if tokenizer and has_text:
        spec = with_answer_ends(spec, tokenizer, is_chat=has_chats)
        settings = settings.model_copy(update={"end_tokens": settings.ends(spec)})
    _check(name, model, arrays, settings, tokenizer)
    speller = Speller(tokenizer, spec, settings.stop, is_chat=has_chats) if tokenizer else None
    stops = StopStrings(speller) if speller and settings.stop else None

    records = Records(settings, speller if wants_text else None)
    settings, states = _seeded(model, settings), encoder_hidden_states
    tokens = stream(model, arrays, settings, stops=stops, states=states, in_step=bool(on_token))
    with closing(tokens):
        for token in tokens:
            records.add(token)
            if on_token:
                on_token(records.index(token), token.id)
    return list(records.due())


def _settings(name: str, model: Model, keywords: Mapping[str, Any]) -> Generation:
    """Return the settings that a call's keywords and the model's stored ones make together."""
    known = {*Generation.model_fields, *_OWN_KEYWORDS} - {"stored"}
    if unknown := sorted(keywords.keys() - known):
        raise InputError(f"{name} has no keyword {unknown[0]!r}; {suggest(unknown[0], known)}")
    values = {"seed": None, **keywords}
    for key in ("end_tokens", "stop"):
        if isinstance(given := values.get(key), Iterable):
            values[key] = [given] if isinstance(given, str) else list(given)
    return Generation.parse(values).with_stored(model.generation_defaults, model.spec)


def _check(
    name: str,
    model: Model,
    prompts: Sequence[Array],
    settings: Generation,
    tokenizer: Tokenizer | None,
) -> None:
    """Refuse what the model cannot do, and a call in which the ranks differ."""
    named = {f"prompt {i}": prompt for i, prompt in enumerate(prompts, 1)}
    shared = settings.model_dump(exclude={"seed"})  # only the seed of the rank that picks counts
    if settings.stop:
        shared["the tokenizer"] = tokenizer and tokenizer.stored.fingerprint
    check_same([model.mesh.world], named | shared, f"give {name} the same on every rank")
    model.checks.before_generation(model)
    if not prompts:
        raise InputError("there are no prompts; give one or more")
    settings.check(model.spec)
    check_stop(settings.stop, tokenizer)
    for what, prompt in named.items():
        settings.budget(model.spec, prompt, what)


def _seeded(model: Model, settings: Generation) -> Generation:
    """Give a call without a seed the model's next: 0, and then hashes that nobody would choose."""
    if settings.seed is not None:
        return settings
    number = model.unseeded_calls
    if not settings.is_greedy:
        model.unseeded_calls += 1
    return settings.model_copy(update={"seed": addressed.key("call", number) if number else 0})
