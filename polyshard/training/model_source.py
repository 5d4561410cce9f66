"""Resolving [model] and [lora] into a spec, a tokenizer and an adapter that fit each other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from polyshard.core.errors import InputError
from polyshard.data.columns import OnlyPrompts, OtherKindOfRows
from polyshard.data.config import NO_PATH
from polyshard.data.labels import LabelSurvey
from polyshard.data.reading import DataReader
from polyshard.data.samples import Dataset
from polyshard.lora.adapter import Adapter
from polyshard.lora.targets import Modules
from polyshard.models import Spec, find_model
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec
from polyshard.models.media import NO_MEDIA
from polyshard.models.spec import CLASSIFIER_FIELDS
from polyshard.objectives.built_in import objective_for, setting_for_prompts
from polyshard.objectives.head_check import check_head
from polyshard.objectives.objective import columns_of
from polyshard.storage.hub import expand, pin
from polyshard.tokenization.tokenizer import Tokenizer
from polyshard.training.capacity import check_depth
from polyshard.training.config import RunConfig
from polyshard.training.new_head import head_fields, padding_of, with_padding
from polyshard.weights.loading import (
    load_tokenizer,
    open_store,
    tokenizer_for,
    with_chat_template,
    with_end_tokens,
)
from polyshard.weights.sources.store import Store


def open_source(config: RunConfig, commit: str | None = None) -> Store | None:
    """Open the model that `model.from` names at this moment, or at `commit` on the hub."""
    source, revision = config.model.get("from"), config.model.get("revision")
    if not isinstance(source, str | None):
        raise InputError(f"model.from is {source!r}; give a folder or a hub name, in quotes")
    if not source and revision is not None:
        raise InputError("model.revision has no effect; name a model on the hub as model.from")
    return open_store(pin(source, commit or revision)) if source else None


def describe(
    config: RunConfig, store: Store | None
) -> tuple[Spec, Tokenizer | None, Adapter | None]:
    """Describe the model of a new run, for a tool that has no other use for the run's data.

    The data is read only if it decides the number of labels or the size of the vocabulary. If it
    cannot be read, as when a run is planned on another machine, the vocabulary has room for every
    token.
    """
    spec, tokenizer, adapter = describe_without_data(config, store, needs_names=False)
    if _may_shrink(config, store, spec):
        with suppress(InputError):
            data, validation = read_data(config, store, spec, tokenizer)
            spec = with_turn_end(config, spec, tokenizer, data)
            spec = fit_vocabulary(config, store, spec, data, validation)
    return spec, tokenizer, adapter


def read_data(
    config: RunConfig, store: Store | None, spec: Spec, tokenizer: Tokenizer | None
) -> tuple[Dataset, Dataset | None]:
    """Return the samples to train on, and any to validate with."""
    with _reader(config, store, spec, tokenizer) as reader:
        return reader.for_training()


@contextmanager
def _reader(
    config: RunConfig, store: Store | None, spec: Spec, tokenizer: Tokenizer | None
) -> Iterator[DataReader]:
    """Yield a reader of the objective's rows, and suggest another objective for other rows."""
    objective = config.train.make_objective()
    rows, out = objective.rows, expand(config.out)
    media = store.media if store else NO_MEDIA
    try:
        yield DataReader(config.data, spec, tokenizer, out, rows, columns_of(objective), media)
    except OtherKindOfRows as error:
        fix = f'set train.objective="{objective_for(rows.other)}"'
        raise InputError(error.with_fix(fix)) from None
    except OnlyPrompts as error:
        fix = f"set {setting_for_prompts(objective)}"
        raise InputError(f"{error}, or {fix}, with which the model writes the answers") from None


def with_turn_end(
    config: RunConfig, spec: Spec, tokenizer: Tokenizer | None, data: Dataset
) -> Spec:
    """Make the token that closes an answer an end token of a model that learns from chats."""
    if tokenizer and data.has_chats and "eos_token_id" not in config.model:
        return with_end_tokens(spec, tokenizer.turn_end)
    return spec


def fit_vocabulary(
    config: RunConfig, store: Store | None, spec: Spec, *data: Dataset | None
) -> Spec:
    """Go back to the stored vocabulary if it has every token that the run uses.

    Gemma 3's tokenizer has a token for images, for which its text models have no row.
    """
    if not (store and _may_shrink(config, store, spec)):
        return spec
    used = [tokens.largest_id for each in data if each for tokens in each.sources]
    named = [getattr(spec, key) for key in ("bos_token_id", "pad_token_id") if key in config.model]
    if spec.num_labels:
        named.append(spec.pad_token_id)
    used += [token for token in named if token is not None]
    if max([*used, *spec.end_tokens]) >= (stored := _stored_vocabulary(config, store)):
        return spec
    return spec.model_copy(update={"vocab_size": stored})


def _may_shrink(config: RunConfig, store: Store | None, spec: Spec) -> bool:
    if not store or "vocab_size" in config.model:
        return False
    return _stored_vocabulary(config, store) < spec.vocab_size


def _stored_vocabulary(config: RunConfig, store: Store) -> int:
    return store.spec(_without_head(_fields(config))).vocab_size


def _without_head(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in CLASSIFIER_FIELDS}


def _fields(config: RunConfig) -> dict[str, Any]:
    """Return the keys of [model] that are a spec's."""
    return {k: v for k, v in config.model.items() if k not in ("from", "revision", "type")}


def describe_without_data(
    config: RunConfig,
    store: Store | None,
    begun: Mapping[str, Any] | None = None,
    *,
    needs_names: bool = True,
) -> tuple[Spec, Tokenizer | None, Adapter | None]:
    """Describe a run's model, with room for all of its tokenizer's tokens and with its head.

    `store` is the model that [model] overrides. `begun` are the fields of a run that has begun.
    The adapter is the store's if that has one. It may untie the model's head. A new classifier's
    labels are read from the data, unless their number is given and nothing `needs_names`.
    """
    fields, begun = _fields(config), begun or {}
    check_depth(fields)
    if begun.get("vocab_size"):
        fields = {"vocab_size": begun["vocab_size"]} | fields
    objective = config.train.make_objective()
    if objective.rows.per_document:
        fields = _with_head(config, store, fields, begun, needs_names=needs_names)
    spec, tokenizer = _describe_model(config, store, fields)
    check_head(objective, spec)
    if objective.rows.per_document:
        tokenizer = with_padding(tokenizer, spec.pad_token_id)
    lora = config.lora
    adapter = store.adapter_for(spec, lora) if store else lora and lora.resolve(spec)
    if not adapter:
        return spec, tokenizer, None
    return Modules(spec).spec_with(adapter), tokenizer, adapter


def _with_head(
    config: RunConfig,
    store: Store | None,
    fields: Mapping[str, Any],
    begun: Mapping[str, Any],
    *,
    needs_names: bool,
) -> dict[str, Any]:
    """Add the fields of a head for documents, which a run decides once and then keeps."""
    if begun.get("num_labels"):
        kept = {key: begun[key] for key in CLASSIFIER_FIELDS if begun.get(key) is not None}
        return {**kept, "pad_token_id": begun.get("pad_token_id"), **fields}
    spec, tokenizer = _describe_model(config, store, _without_head(fields))
    if isinstance(spec, EncoderDecoderSpec):
        raise InputError(
            f"the objective needs a classifier, which an encoder-decoder such as {spec.model_type} "
            "cannot be; start from a decoder or an encoder"
        )

    def survey() -> LabelSurvey:
        if config.data.path == [NO_PATH] and not needs_names:
            raise InputError("the number of labels is unknown; set model.num_labels or data.path")
        with _reader(config, store, spec, tokenizer) as reader:
            return reader.survey_labels()

    objective = config.train.make_objective()
    head = head_fields(objective, spec, fields, survey, needs_names=needs_names)
    return {"pad_token_id": padding_of(spec, tokenizer), **fields, **head}


def _describe_model(
    config: RunConfig, store: Store | None, given: Mapping[str, Any]
) -> tuple[Spec, Tokenizer | None]:
    kind, name = config.model.get("type"), config.data.tokenizer
    fields = dict(given)
    if store:
        spec = store.spec(fields)
        if kind not in (None, spec.model_type):
            raise InputError(
                f"model.type is {kind!r} but {store.source} is {spec.model_type!r}; remove it"
            )
        tokenizer = tokenizer_for(store, name)
        if tokenizer and tokenizer.vocab_size > spec.vocab_size:
            spec = store.spec({"vocab_size": tokenizer.vocab_size} | fields)
    elif kind is None:
        raise InputError(
            '[model] needs from = "FOLDER OR HUB NAME", or type = "llama" and its fields'
        )
    else:
        tokenizer = load_tokenizer(name) if name else None
        if tokenizer:
            fields.setdefault("vocab_size", tokenizer.vocab_size)
        if tokenizer and tokenizer.end_token is not None:
            fields.setdefault("eos_token_id", tokenizer.end_token)
        spec = find_model(kind, "model.type").parse(fields, "model")
    if tokenizer and "eos_token_id" not in fields:
        spec = with_end_tokens(spec, tokenizer.end_token)
    return spec, with_chat_template(tokenizer, config.data.chat_template)
