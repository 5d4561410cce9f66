"""Episodes of several turns, in which the model calls a user's functions."""

from __future__ import annotations

import copy
import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from polyshard.core.errors import InputError, StepFailed
from polyshard.data.messages import Message
from polyshard.generation.settings import Generation
from polyshard.models import Spec
from polyshard.models.interface.model import Model
from polyshard.rollouts.calling import Call, make_calls, seconds_allowed
from polyshard.rollouts.episodes import Episode, extend
from polyshard.rollouts.tool_turns import ToolTurns
from polyshard.tokenization.auto_tokenizer import import_transformers
from polyshard.tokenization.tokenizer import Tokenizer
from polyshard.users_code import function_of


def schemas_of(tools: Sequence[str]) -> list[dict[str, Any]]:
    """Return the description of each tool that a chat template is given."""
    schemas: dict[str, dict[str, Any]] = {}
    for tool in tools:
        function = function_of(tool, "train.tools")
        try:
            schema = import_transformers().utils.chat_template_utils.get_json_schema(function)
        except Exception as error:  # such as a NameError from an annotation
            raise InputError(
                f"train.tools has {tool!r}, which cannot be described to the model ({error}); give "
                "a function with a type for each argument, and with a docstring that has a line "
                "`Args:` and, indented below that, a line `name: meaning` for each argument"
            ) from None
        name = schema["function"]["name"]
        if name in schemas:
            raise InputError(
                f"train.tools has two functions named {name}, which the model cannot tell apart; "
                "rename one, or leave it out"
            )
        schemas[name] = schema
    return list(schemas.values())


def turns_of(tools: Sequence[str], spec: Spec, tokenizer: Tokenizer | None) -> ToolTurns:
    """Return the way in which a model writes and reads about tools, or refuse one that cannot."""
    if tokenizer is None:
        raise InputError("tools are given, but the model has no tokenizer; name data.tokenizer")
    return ToolTurns(tokenizer, spec.end_tokens, schemas_of(tools))


class _Round(NamedTuple):
    """The outcome of one round of calls, which a replica's leader sends to its other ranks."""

    # For each episode, its new messages, and the tokens that it goes on from if it does.
    additions: Sequence[tuple[list[Message], list[int] | None]] = ()
    calls: int = 0
    errors: int = 0  # calls that the model is told have failed
    failure: str | None = None  # the reason why the run cannot go on


class Toolbox:
    """The tools of a run."""

    def __init__(
        self,
        tools: Sequence[str],
        model: Model,
        tokenizer: Tokenizer | None,
        beat: Callable[[str], None],
    ) -> None:
        self.model, self.mesh, self.beat = model, model.mesh, beat
        self.turns = turns_of(tools, model.spec, tokenizer)
        names = (schema["function"]["name"] for schema in schemas_of(tools))
        self.functions = dict(zip(names, map(function_of, tools), strict=True))

    def play(self, episodes: Sequence[Episode], settings: Generation) -> dict[str, float]:
        """Sample the episodes to their ends, and return the metrics of all replicas' calls.

        Every rank calls this, and goes through rounds until no replica has an episode left.
        """
        mesh, playing, counts = self.mesh, list(episodes), Counter[str]()
        while True:
            extend(self.model, playing, settings)
            self.beat("calling tools")
            told = _Round(*mesh.from_leader(self._answer(playing) if mesh.leads_replica else None))
            for episode, (messages, ids) in zip(playing, told.additions, strict=False):
                episode.messages = [*(episode.messages or ()), *messages]
                episode.ids += ids or ()
                episode.logprobs += [None] * len(ids or ())
            pairs = zip(playing, told.additions, strict=False)
            playing = [episode for episode, (_, ids) in pairs if ids is not None]

            own = told.failure, told.calls, told.errors, len(playing), len(episodes)
            failures, calls, errors, left, sizes = zip(*mesh.batch_group.exchange(own), strict=True)
            if any(failures):
                raise StepFailed(next(filter(None, failures)))
            counts.update(calls=sum(calls), errors=sum(errors))
            if not any(left):
                return {
                    "tools/call_frequency": counts["calls"] / sum(sizes),
                    "tools/failure_frequency": counts["errors"] / max(counts["calls"], 1),
                }
            self.beat("sampling after tools")

    def _answer(self, episodes: Sequence[Episode]) -> _Round:
        """Read each episode's latest turn, and make its calls."""
        turns = [self._latest_turn(episode) for episode in episodes]
        asked = list(map(self._calls_in, turns, episodes))
        calls = [call for own in asked for _, call in own]
        make_calls(calls, seconds_allowed(self.mesh))
        if late := [call for call in calls if call.timed_out_after is not None]:
            fix = "give the tool a time limit of its own, or raise parallel.timeout"
            return _Round(failure=f"{late[0].failure}; {fix}")

        additions: list[tuple[list[Message], list[int] | None]] = []
        for episode, turn, own in zip(episodes, turns, asked, strict=True):
            results, row = [_result(name, call) for name, call in own], episode.prompt.row
            try:
                ids = self.turns.ids_after(results, row.options) if results else None
            except InputError as error:
                return _Round(failure=f"{row.name}: {error}")
            fits = ids is not None and len(episode.ids) + len(ids) < episode.room
            additions.append(([turn, *results], ids) if fits else ([turn], None))
        return _Round(additions, len(calls), sum(call.error is not None for call in calls))

    def _latest_turn(self, episode: Episode) -> Message:
        given = (i + 1 for i, logprob in enumerate(episode.logprobs) if logprob is None)
        start = max(given, default=0)
        before = [*episode.prompt.input_ids.tolist(), *episode.ids[:start]]
        return self.turns.read(before, episode.ids[start:])

    def _calls_in(self, turn: Message, episode: Episode) -> list[tuple[str, Call]]:
        """Return the calls that a turn asks for, each with its tool's name."""
        calls = []
        for asked in turn.get("tool_calls", ()):
            name, arguments = asked["function"]["name"], asked["function"]["arguments"]
            label = f"the tool {name}, called for {episode.prompt.row.name},"
            calls.append((name, Call(label, partial(self._run, name, arguments))))
        return calls

    def _run(self, name: str, arguments: Any) -> Any:
        if name not in self.functions:
            raise ValueError(f"Tool {name} not found.")
        if not isinstance(arguments, dict):  # Python's own words would name the user's module
            kind = type(arguments).__name__
            raise TypeError(f"{name}() argument after ** must be a mapping, not {kind}")
        # The tool gets a copy, since rewards and records show the arguments as they were written.
        return self.functions[name](**copy.deepcopy(arguments))


def _result(name: str, call: Call) -> Message:
    """Return the message with a call's outcome, as TRL words it."""
    value = call.value if call.error is None else {"error": str(call.error)}
    content = str(value)
    if isinstance(value, list):  # which TRL leaves a list
        with suppress(TypeError, ValueError):
            content = json.loads(json.dumps(value))
    return {"role": "tool", "name": name, "content": content}
