"""A model's chat template, rendered as transformers renders it, in Jinja's sandbox."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NoReturn, TypeAlias

from polyshard.core.errors import InputError

Messages: TypeAlias = Sequence[Mapping[str, Any]]

# These only mark the assistant's words, which `Chat.answers` finds without them.
_GENERATION_TAGS = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")

_TRAINING_DAY = datetime(2025, 1, 1)  # some templates print the date, and data must not change


class Chat:
    """`config` is tokenizer_config.json, and `template` chat_template.jinja, which beats it."""

    def __init__(self, name: str, config: Mapping[str, Any], template: str | None = None) -> None:
        self.name = name
        self.source = template or config.get("chat_template")
        self.special = {
            key: token.get("content") if isinstance(token, dict) else token
            for key, token in config.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }

    def render(
        self, messages: Messages, *, as_prompt: bool = True, day: datetime | None = None
    ) -> str:
        from jinja2 import TemplateError

        try:
            text: str = self._template.render(
                messages=messages,
                add_generation_prompt=as_prompt,
                strftime_now=(day or datetime.now()).strftime,
            )
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"the chat template of {self.name} failed ({error}); give plain text instead"
            ) from None
        return text

    def answers(self, messages: Messages) -> tuple[str, list[tuple[int, int]]]:
        """The whole conversation, and the span of each of the assistant's turns in it."""
        render = partial(self.render, day=_TRAINING_DAY)
        whole, spans = render(messages, as_prompt=False), []
        for i, message in enumerate(messages):
            if message["role"] == "assistant":
                before = render(messages[:i])
                after = render(messages[: i + 1], as_prompt=False)
                if not (whole.startswith(after) and after.startswith(before)):
                    raise InputError(
                        f"the chat template of {self.name} rewrites earlier turns, so the answers "
                        "cannot be located; give rows of prompt and completion instead"
                    )
                spans.append((len(before), len(after)))
        return whole, spans

    @cached_property
    def _template(self) -> Any:
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def raise_exception(message: str) -> NoReturn:
            raise TemplateError(message)

        source = self.source
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if not isinstance(source, str):
            raise InputError(
                f"{self.name} has no chat template; give plain text instead, or use an "
                "instruction-tuned model's tokenizer"
            )
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda x, **options: json.dumps(
            x, **{"ensure_ascii": False} | options
        )
        source = _GENERATION_TAGS.sub(
            lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source
        )
        helpers = {"raise_exception": raise_exception}
        return jinja.from_string(
            source, {"tools": None, "documents": None, **helpers, **self.special}
        )
