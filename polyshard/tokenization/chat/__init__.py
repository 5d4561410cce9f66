"""A tokenizer's chat templates, rendered as transformers does and within limits."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from polyshard.core.errors import InputError
from polyshard.tokenization.auto_tokenizer import import_transformers

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Span: TypeAlias = tuple[int, int]  # a start, and a stop that is not included

CONTROL = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]")  # how special tokens are spelled

_ANSWER = "4817130317184"  # stands in for an answer, and is easy to find in the rendered text
_TRIAL = [{"role": role, "content": "a"} for role in ("user", "assistant")] * 100


class TemplateFailed(InputError):
    """The template does not take these messages. It may take them in another form."""


@dataclass(frozen=True)
class Chat:
    """A tokenizer's chat templates, and the variables that they are rendered with."""

    name: str
    templates: Mapping[str, str]  # "default", and perhaps "tool_use"
    special: Mapping[str, Any]  # variables of every template, such as `bos_token`
    added: Sequence[str] = ()  # the spellings of the tokens that were added to the vocabulary

    @functools.cached_property
    def closing(self) -> str | None:
        """The text after a last answer, or None if the template refuses the simplest chat."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _ANSWER}]
        if "default" in self.templates:
            with suppress(TemplateFailed):
                _, found, closing = self.render(turns, {})[0].partition(_ANSWER)
                return closing if found else None
        return None

    @functools.cached_property
    def lacking_end(self) -> str:
        """The tokenizer's end token if the template closes an answer with no token, or else ""."""
        closing = self.closing
        end = str(self.special.get("eos_token") or "")
        if closing is None or CONTROL.search(closing):
            return ""
        return "" if any(token in closing for token in (end, *self.added)) else end

    def template(self, options: Mapping[str, Any]) -> str:
        """Return the source of the template that `options` select, or refuse if there is none."""
        has_tools = options.get("tools") is not None and "tool_use" in self.templates
        if found := self.templates.get("tool_use" if has_tools else "default"):
            return found
        raise InputError(
            f"{self.name} has no chat template; take an instruction-tuned model's tokenizer, or "
            "name a .jinja file or such a model as data.chat_template"
        )

    def render(
        self, messages: Messages, options: Mapping[str, Any], *, as_prompt: bool = False
    ) -> tuple[str, list[Span]]:
        """Return the text, and what the template's generation tags enclose.

        `options` are those of `apply_chat_template`, such as `tools`.
        """
        from jinja2 import pass_context

        from polyshard.tokenization.chat import budget, sandbox

        source = self.template(options)
        spans: list[Span] = []
        # A long chat has a large budget, which is slow to run out. A shorter trial chat exposes a
        # runaway template sooner.
        if len(messages) > len(_TRIAL):
            with suppress(TemplateFailed):
                self.render(_TRIAL, options, as_prompt=as_prompt)

        @pass_context
        def within_limits(context: Any) -> str:
            text, spans[:] = sandbox.render(source, context.environment, context.get_all())
            return text

        utils = import_transformers().utils.chat_template_utils
        try:
            if len(source) > budget.LONGEST_SOURCE:
                raise budget.OverBudget(
                    f"is longer than the limit of {budget.LONGEST_SOURCE:,} characters"
                )
            texts, _ = utils.render_jinja_template(
                conversations=[messages],
                chat_template=_host(source),
                add_generation_prompt=as_prompt,
                **{**self.special, **options, "within_limits": within_limits},
            )
        except budget.OverBudget as error:
            raise self._too_costly(str(error)) from None
        except RecursionError:
            raise self._too_costly("nests deeper than the limit of Python") from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateFailed(
                f"the chat template of {self.name} failed ({error}); give the messages as it "
                "expects them, or use another template"
            ) from None
        return texts[0], spans

    def _too_costly(self, reason: str) -> InputError:
        return InputError(
            f"the chat template of {self.name} {reason}; take another model's tokenizer, or in "
            "training name another template as data.chat_template"
        )


@functools.lru_cache
def _host(source: str) -> str:
    """Return the template that transformers is given, which hands its variables on to `source`.

    transformers thus still reads the options. It looks for some in the text, hence the comment.
    """
    return "{{ within_limits() }}{# " + source.replace("#", "") + " #}"
