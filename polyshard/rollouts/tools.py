"""Episodes of several turns, in which the model calls a user's functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from polyshard.generation.settings import Generation
from polyshard.models.interface.model import Model
from polyshard.rollouts.episodes import Episode, extend
from polyshard.tokenization.tokenizer import Tokenizer


def schemas_of(tools: Sequence[str]) -> list[dict[str, Any]]:
    """Return the description of each tool that a chat template is given."""
    return []


class Toolbox:
    """The tools of a run."""

    def __init__(
        self,
        tools: Sequence[str],
        model: Model,
        tokenizer: Tokenizer | None,
        beat: Callable[[str], None],
    ) -> None:
        self.model = model

    def play(self, episodes: Sequence[Episode], settings: Generation) -> dict[str, float]:
        """Sample the episodes to their ends, and return the metrics of all replicas' calls."""
        extend(self.model, episodes, settings)
        return {}
