"""Calling a reward function as TRL does, and checking what it returns and logs."""

from __future__ import annotations

import copy
import inspect
import json
import math
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from polyshard.core.errors import InputError, StepFailed
from polyshard.data.prompt_columns import REWARD_KEYWORDS
from polyshard.rollouts.calling import Call
from polyshard.rollouts.episodes import Episode
from polyshard.tokenization.tokenizer import Tokenizer
from polyshard.users_code import function_of

_LARGEST = float(np.finfo(np.float32).max)  # beyond which a reward is infinite in TRL too


class TrainerState(NamedTuple):
    """The progress of a run, under the names that a reward function of TRL's reads."""

    global_step: int  # the number of steps that have been taken
    max_steps: int


def check_function(name: str, columns: Collection[str] | None) -> None:
    """Refuse a function that cannot be called for rows with `columns`, if those are known."""
    function = function_of(name, "train.rewards")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # it is written in C
        return
    keywords = [*REWARD_KEYWORDS, *(columns or ())]
    try:
        (signature.bind_partial if columns is None else signature.bind)(**dict.fromkeys(keywords))
    except TypeError as error:
        raise InputError(
            f"the reward {name} cannot be called ({error}); it gets only keywords, which are "
            f"{', '.join(keywords)}, so name those that it reads, and end with **kwargs"
        ) from None


def keywords_for(
    group: Sequence[Episode], tokenizer: Tokenizer | None, state: TrainerState
) -> dict[str, Any]:
    """Return the keywords that all reward functions get for one prompt's completions."""
    row = group[0].prompt.row
    return {name: [value] * len(group) for name, value in row.columns.items()} | {
        "prompts": [row.prompt] * len(group),
        "completions": [episode.completion(tokenizer) for episode in group],
        "completion_ids": [episode.ids for episode in group],
        "trainer_state": state,
    }


class Scoring:
    """One function's call for one group, and what it logs."""

    def __init__(self, label: str, function: Callable[..., Any], keywords: Mapping[str, Any]):
        self.count = len(keywords["prompts"])
        self.metrics: list[tuple[str, float]] = []
        self._extras: dict[str, list[Any]] = {}
        self.call = Call(label, lambda: function(**self._begin(keywords)))

    def _begin(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keywords for an attempt at the call, and forget what an earlier one logged."""
        self.metrics, self._extras = [], {}
        # Each entry is copied alone, so that a change to one reaches no other.
        own = {
            name: [copy.deepcopy(entry) for entry in value] if isinstance(value, list) else value
            for name, value in keywords.items()
        }
        return own | {"log_metric": self._log_metric, "log_extra": self._log_extra}

    def rewards(self) -> list[float]:
        """Return a reward for each completion, with NaN for None, or raise `StepFailed`."""
        label, returned = self.call.label, self.call.value
        rule = "return a list with a finite number, or None for no opinion, for each completion"
        if not (isinstance(returned, list | tuple) or getattr(returned, "ndim", None)):
            raise StepFailed(f"{label} returned {reprlib.repr(returned)}; {rule}")
        if len(returned) != self.count:
            raise StepFailed(
                f"{label} returned {len(returned)} value(s) for {self.count} completions; {rule}"
            )
        rewards = []
        for i, value in enumerate(returned):
            number = math.nan if value is None else _number(value)
            if number is None or not (value is None or abs(number) <= _LARGEST):
                raise StepFailed(
                    f"{label} returned {reprlib.repr(value)} for completion {i + 1}; {rule}"
                )
            rewards.append(number)
        return rewards

    def extras(self) -> dict[str, list[Any]]:
        """Return each logged column. One that has not a value for each completion is repeated."""
        return {
            column: values if len(values) == self.count else [values] * self.count
            for column, values in self._extras.items()
        }

    def _log_metric(self, name: str, value: Any) -> None:
        if (number := _number(value)) is None:
            raise TypeError(f"log_metric takes a name and a number, not {reprlib.repr(value)}")
        if math.isfinite(number):
            self.metrics.append((str(name), number))

    def _log_extra(self, column: str, values: Iterable[Any]) -> None:
        values = [values] if isinstance(values, str) else values
        self._extras.setdefault(str(column), []).extend(map(_for_json, values))


def _number(value: Any) -> float | None:
    """Return any number, or a tensor of one element, as a float. Anything else gives None."""
    with suppress(Exception):  # each framework has its own error for several elements
        value = value.item() if hasattr(value, "item") else value
        return None if isinstance(value, str | bytes) else float(value)
    return None


def _for_json(value: Any) -> Any:
    """Return a value in JSON's types, with text for whatever has none."""

    def plain(item: Any) -> Any:
        return item.tolist() if hasattr(item, "tolist") else str(item)

    try:
        return json.loads(json.dumps(value, default=plain), parse_constant=str)
    except (TypeError, ValueError):  # it has such keys, or holds itself
        return str(value)
