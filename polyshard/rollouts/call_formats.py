"""The ways in which models write their calls of tools, as response templates of transformers.

Few tokenizers have a response template of their own. One of these then stands in for it.
"""

from __future__ import annotations

from typing import Any

_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def _format(opening: str, **calls: Any) -> dict[str, Any]:
    """Return the template for turns, without their end token, in which a call has an `opening`."""
    return {
        "defaults": {"role": "assistant"},
        # All that a prompt contributes to the turn is a thought that it has begun.
        "start_anchor_pattern": r"\A.*?(?=(?:<think>\s*)?\Z)",
        "fields": {
            "reasoning_content": {"open": "<think>", "close_pattern": r"</think>\s*"},
            "tool_calls": {"open_pattern": opening, "content": "json", "repeats": True} | calls,
            "content": {},
        },
    }


FORMATS = {
    # <tool_call><function=f><parameter=a>1</parameter></function></tool_call>
    "Qwen3.5": _format(
        r"<tool_call>\s*<function=(?P<name>[^<>\n]+)>",
        close_pattern=r"</tool_call>\s*",
        content="xml-inline",
        content_args={
            "tag_pattern": r"<parameter=(?P<key>[^<>]+)>\n?(?P<value>.*?)\n?</parameter>"
        },
        transform=_NAMED,
    ),
    # <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
    "Hermes": _format("<tool_call>", close_pattern=r"</tool_call>\s*"),
    # {"name": "f", "parameters": {"a": 1}}
    "Llama 3": _format(
        r'(?:<\|python_tag\|>)?\{\s*"name":\s*"(?P<name>[^"]+)",\s*"parameters":',
        close_pattern=r"\}\s*\Z",
        transform=_NAMED,
    ),
    # [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]
    "Mistral": _format(r"\[TOOL_CALLS\]", repeats=False),
    # [TOOL_CALLS]f[ARGS]{"a": 1}
    "Mistral Small 3.2": _format(
        r"\[TOOL_CALLS\](?P<name>[^\[\]]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
        close_pattern=r"(?=\[TOOL_CALLS\])",
        transform=_NAMED,
    ),
    # <|tool_call|>[{"name": "f", "arguments": {"a": 1}}]
    "Granite 3": _format(r"<\|tool_call\|>", repeats=False),
}
