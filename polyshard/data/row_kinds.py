"""The kinds of rows that an objective can ask the data for."""

import enum


class Rows(enum.Enum):
    EXAMPLES = "examples"  # text, chats, prompts with completions, or token ids
    PAIRS = "pairs"  # a prompt with a chosen and a rejected answer

    @property
    def other(self) -> "Rows":
        """The kind that rows are of, if they are refused as not of this one."""
        return Rows.EXAMPLES if self is Rows.PAIRS else Rows.PAIRS

    @property
    def documents(self) -> int:
        """The number of documents in a sample that is not packed."""
        return 2 if self is Rows.PAIRS else 1
