"""Data sets of prompts, for an objective whose model writes the answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.batch.sample import IGNORE, Sample
from polyshard.models import Spec
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec


@dataclass(frozen=True)
class PromptRow:
    """The `row` of a sample that is a prompt."""

    name: str  # its file and line, for an error's message
    prompt: Any  # a text, a list of messages, or for a row of token ids a list of those
    room: int  # the most tokens that an answer may have, within the limit on a row's length
    columns: Mapping[str, Any] = field(default_factory=dict)  # the row's others
    options: Mapping[str, Any] = field(default_factory=dict)  # of its chat template, such as tools

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list) and isinstance(self.prompt[0], Mapping)


def prompt_sample(spec: Spec, place: int, ids: Array, row: PromptRow) -> Sample:
    """Return a prompt as the model reads it before an answer's first token. It has no target."""
    source = None
    if isinstance(spec, EncoderDecoderSpec):
        source = Sample(place, ids, np.arange(len(ids)), (len(ids),))
        ids = np.array([spec.start_token])
    targets = np.full(len(ids), IGNORE)
    return Sample(place, ids, np.arange(len(ids)), (len(ids),), targets, source, row=row)
