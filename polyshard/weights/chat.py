"""A tokenizer's chat templates, which transformers renders in Jinja's sandbox."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from polyshard.core.errors import InputError
from polyshard.weights.auto_tokenizer import import_transformers

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Span: TypeAlias = tuple[int, int]  # a start, and a stop that is not included


class TemplateFailed(InputError):
    pass


@dataclass(frozen=True)
class Chat:
    name: str
    templates: Mapping[str, str]  # "default", and perhaps "tool_use"
    special: Mapping[str, Any]  # variables of every template, such as `bos_token`

    def template(self, options: Mapping[str, Any]) -> str:
        has_tools = options.get("tools") is not None and "tool_use" in self.templates
        if found := self.templates.get("tool_use" if has_tools else "default"):
            return found
        raise InputError(
            f"{self.name} has no chat template; take an instruction-tuned model's tokenizer, or in "
            "training name a .jinja file or such a model as data.chat_template"
        )

    def render(
        self,
        messages: Messages,
        options: Mapping[str, Any],
        *,
        as_prompt: bool = False,
        tagged: bool = False,
    ) -> tuple[str, list[Span]]:
        """The text and, if the template is `tagged`, what its generation tags enclose.

        `options` are those of `apply_chat_template`, such as `tools`.
        """
        template, utils = self.template(options), import_transformers().utils.chat_template_utils
        try:
            texts, spans = utils.render_jinja_template(
                conversations=[messages],
                chat_template=template,
                add_generation_prompt=as_prompt,
                return_assistant_tokens_mask=tagged,
                **{**self.special, **options},
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateFailed(
                f"the chat template of {self.name} failed ({error}); give the messages as it "
                "expects them, or use another template"
            ) from None
        return texts[0], spans[0] if tagged else []
