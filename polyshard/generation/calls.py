"""`polyshard.generate` and `polyshard.sample`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, TypedDict

from polyshard.core.backend import Tensor
from polyshard.core.errors import InputError, suggest
from polyshard.core.parallel.agreement import check_same
from polyshard.core.random import addressed
from polyshard.data.prompt_rows import Form, Prompt
from polyshard.generation.decoding import stream
from polyshard.generation.given_prompts import is_token_ids, read_prompts
from polyshard.generation.records import Record, Records
from polyshard.generation.settings import Generation
from polyshard.generation.text import Endings, check_stop
from polyshard.models.interface.model import Model
from polyshard.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Keywords(TypedDict, total=False):
    """The keywords that `generate` and `sample` share."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    end_tokens: Iterable[int] | None
    stop: str | Iterable[str] | None
    repetition_penalty: float | None
    generation_config: bool
    batch_size: int | None
    cache_tokens: int | None
    prefill_chunk: int
    tokenizer: Tokenizer | None
    on_token: Callable[[int, int], None] | None
    encoder_hidden_states: Sequence[Tensor] | None


def generate(model: Model, prompts: Iterable[Any], **keywords: Unpack[Keywords]) -> list[list[int]]:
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
    return [record.ids for record in _call("generate", model, prompts, keywords)]


def sample(
    model: Model,
    prompts: Iterable[Any],
    *,
    n: int = 1,
    logprobs: bool = False,
    **keywords: Unpack[Keywords],
) -> list[Record]:
    """Return a record of each of the `n` samples of each prompt, in the order of the prompts.

    The prompts and the other keywords are those of `generate`. A record is a dict whose keys are
    also attributes: `row`, `sample`, `ids`, `text`, `finish` and `logprobs`.
    """
    return _call("sample", model, prompts, keywords, n=n, logprobs=logprobs)


def _call(
    name: str, model: Model, prompts: Iterable[Any], keywords: Keywords, **own: Any
) -> list[Record]:
    """Do the work of the function called `name`. Only `sample` has `own` settings, and texts."""
    tokenizer, on_token = keywords.get("tokenizer"), keywords.get("on_token")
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
    known = {*Keywords.__annotations__, *own}
    if unknown := sorted(keywords.keys() - known):
        raise InputError(f"{name} has no keyword {unknown[0]!r}; {suggest(unknown[0], known)}")
    prompts, settings = list(prompts), _settings(model, {**keywords, **own})
    needs_tokenizer = own or settings.stop or not all(map(is_token_ids, prompts))
    if tokenizer is None and model.source_tokenizer and needs_tokenizer:
        tokenizer = model.source_tokenizer.opened
    read = list(read_prompts(model, prompts, tokenizer))
    _check(name, model, read, settings, tokenizer)

    forms = [prompt.form for prompt in read]
    endings = Endings(tokenizer, model.spec, settings, forms) if tokenizer else None
    records = Records(settings, endings if own else None)
    tokens = stream(
        model,
        [prompt.ids for prompt in read],
        _seeded(model, settings),
        stops=endings,
        states=keywords.get("encoder_hidden_states"),
        in_step=bool(on_token),
    )
    with closing(tokens):
        for token in tokens:
            records.add(token)
            if on_token:
                on_token(records.index(token), token.id)
    return list(records.due())


def _settings(model: Model, keywords: Mapping[str, Any]) -> Generation:
    """Return the settings that a call's keywords and the model's stored ones make together."""
    values = {"seed": None} | {k: x for k, x in keywords.items() if k in Generation.model_fields}
    for key in ("end_tokens", "stop"):
        if isinstance(given := values.get(key), Iterable):
            values[key] = [given] if isinstance(given, str) else list(given)
    return Generation.parse(values).with_stored(model.generation_defaults, model.spec)


def _check(
    name: str,
    model: Model,
    prompts: Sequence[Prompt],
    settings: Generation,
    tokenizer: Tokenizer | None,
) -> None:
    """Refuse what the model cannot do, and a call in which the ranks differ."""
    named = {prompt.name: prompt.ids for prompt in prompts}
    shared = settings.model_dump(exclude={"seed"})  # only the seed of the rank that picks counts
    shared["the forms of the prompts"] = [prompt.form.name for prompt in prompts]
    if settings.stop or any(prompt.form is not Form.IDS for prompt in prompts):
        shared["the tokenizer"] = tokenizer and tokenizer.stored.fingerprint
    check_same([model.mesh.world], named | shared, f"give {name} the same on every rank")
    model.checks.before_generation(model)
    if not prompts:
        raise InputError("there are no prompts; give one or more")
    settings.check(model.spec)
    check_stop(settings, tokenizer)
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
