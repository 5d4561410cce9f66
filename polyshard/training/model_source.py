"""From [model] and [lora] to a spec, a tokenizer and an adapter that fit each other."""

from __future__ import annotations

from polyshard.core.errors import InputError
from polyshard.core.nn.lora import Adapter
from polyshard.models import Spec, find_model
from polyshard.models.adapters import Modules
from polyshard.training.capacity import check_depth
from polyshard.training.config import RunConfig
from polyshard.weights.hub import Source, pin
from polyshard.weights.stored import (
    load_tokenizer,
    open_store,
    tokenizer_for,
    with_chat_template,
    with_end_tokens,
)
from polyshard.weights.tokenizer import Tokenizer


def source_of(config: RunConfig, commit: str | None = None) -> Source | None:
    source, revision = config.model.get("from"), config.model.get("revision")
    if not isinstance(source, str | None):
        raise InputError(f"model.from is {source!r}; give a folder or a hub name, in quotes")
    if not source and revision is not None:
        raise InputError("model.revision has no effect; name a model on the hub as model.from")
    return pin(source, commit or revision) if source else None


def describe_model(
    config: RunConfig, source: Source | None = None, vocab_size: int | None = None
) -> tuple[Spec, Tokenizer | None]:
    """`source` stands in for `model.from`. `vocab_size` is that of a run that has begun."""
    source, kind, name = (
        source or source_of(config),
        config.model.get("type"),
        config.data.tokenizer,
    )
    fields = {k: v for k, v in config.model.items() if k not in ("from", "revision", "type")}
    check_depth(fields)
    fields = {"vocab_size": vocab_size} | fields if vocab_size else fields
    if source:
        spec = (store := open_store(source)).spec(fields)
        if kind not in (None, spec.model_type):
            raise InputError(
                f"model.type is {kind!r} but {source} is {spec.model_type!r}; remove it"
            )
        tokenizer = tokenizer_for(source, name)
        if tokenizer and tokenizer.vocab_size > spec.vocab_size:
            spec = store.spec({"vocab_size": tokenizer.vocab_size} | fields)
    elif kind is None:
        raise InputError(
            '[model] needs from = "FOLDER OR HUB NAME", or type = "llama" and its fields'
        )
    else:
        if tokenizer := load_tokenizer(name) if name else None:
            fields.setdefault("vocab_size", tokenizer.vocab_size)
        if tokenizer and tokenizer.end_token is not None:
            fields.setdefault("eos_token_id", tokenizer.end_token)
        spec = find_model(kind, "model.type").parse(fields, "model")
    if tokenizer and "eos_token_id" not in fields:
        spec = with_end_tokens(spec, tokenizer.end_token)
    return spec, with_chat_template(tokenizer, config.data.chat_template)


def describe_adapter(
    config: RunConfig, spec: Spec, source: Source | None = None
) -> tuple[Spec, Adapter | None]:
    """The source's adapter if it has one, or else a new one. It may untie the model's head."""
    source, lora = source or source_of(config), config.lora
    if stored := open_store(source).adapter if source else None:
        adapter = lora.continuing(stored, spec, source) if lora else stored
    elif lora:
        adapter = lora.resolve(spec)
    else:
        return spec, None
    return Modules(spec).spec_with(adapter), adapter
