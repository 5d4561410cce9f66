"""The options of `polyshard generate`, and the combinations of them that make sense."""

from __future__ import annotations

from pydantic import model_validator

from polyshard.core.errors import InputError
from polyshard.data.config import DataConfig
from polyshard.data.formats.text import NOT_TEXT
from polyshard.generation.settings import Generation
from polyshard.training.config import ModelRequest


class Request(ModelRequest):
    """The options of `polyshard generate`."""

    prompts: list[str]
    data: DataConfig | None  # the files of prompts, and how their rows are read
    generation: Generation
    tokenizer: str | None
    chat_template: str | None
    chat: bool
    system: str | None
    as_json: bool

    @model_validator(mode="after")
    def _has_work(self) -> Request:
        if self.prompts and self.data:
            raise InputError("--prompt and --data are both given; keep one")
        if not self.chat and not self.data:
            for flag, value in (("--system", self.system), ("--chat-template", self.chat_template)):
                if value is not None:
                    raise InputError(f"{flag} has no effect; add --chat")
            if not self.prompts:
                raise InputError(
                    "there is nothing to continue; give --prompt or --data, or --chat to converse"
                )
        if self.generation.logprobs and not self.as_json:
            raise InputError("--logprobs has no effect; add --json")
        if self.is_conversation and (self.generation.n > 1 or self.generation.batch_size):
            flag = "--n" if self.generation.n > 1 else "--batch-size"
            raise InputError(
                f"a conversation has one answer at a time; leave out {flag}, or give --prompt or "
                "--data"
            )
        if self.data and not all(self.data.path):
            raise InputError("--data is empty; name a file, a folder or a glob, or - for a pipe")
        for number, text in enumerate(self.prompts, 1):
            if not text:
                raise InputError(f"prompt {number} is empty; give it some text")
            check_text(text, f"prompt {number}")
        check_text(self.system or "", "--system")
        return self

    @property
    def is_conversation(self) -> bool:
        return not self.prompts and not self.data

    @property
    def system_messages(self) -> list[dict[str, str]]:
        """The messages that open a chat: the system message, if there is one."""
        return [] if self.system is None else [{"role": "system", "content": self.system}]


def check_text(text: str, what: str) -> None:
    """Refuse a text that is not valid UTF-8. `what` names it in the error."""
    if NOT_TEXT.search(text):
        raise InputError(f"{what} has bytes that are not UTF-8; retype it")
