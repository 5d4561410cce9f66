"""A model's chat template, rendered as transformers renders it, in Jinja's sandbox."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from polyshard.core.errors import InputError
from polyshard.weights.hub import Source, fetch, read_json

# These only mark the assistant's words, for training.
_GENERATION_TAGS = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def render_chat(source: Source, messages: Sequence[Mapping[str, str]]) -> str:
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    path = fetch(source, "tokenizer_config.json")
    config = read_json(path) if path else {}
    template = _GENERATION_TAGS.sub(
        lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", _template(source, config)
    )
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda x, **options: json.dumps(
        x, **{"ensure_ascii": False} | options
    )
    special = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    try:
        return jinja.from_string(template).render(
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=raise_exception,
            strftime_now=datetime.now().strftime,
            **special,
        )
    except (TemplateError, TypeError) as error:
        raise InputError(
            f"the chat template of {source} failed ({error}); give the prompt as plain text"
        ) from None


def _template(source: Source, config: Mapping[str, Any]) -> str:
    if path := fetch(source, "chat_template.jinja", optional=True):
        return path.read_text(encoding="utf-8-sig", errors="replace")
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if not isinstance(template, str):
        raise InputError(
            f"{source} has no chat template; give the prompt as plain text, or use an "
            "instruction-tuned model"
        )
    return template
