"""The settings in a model's generation_config.json that change even greedy text.

Each is obeyed as transformers obeys it, or refused. Those that only turn sampling on, shape it or
limit the length are not applied, since generation is greedy unless its caller says otherwise.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, Strict

from polyshard.core.errors import InputError
from polyshard.core.nn.layers import check_ids
from polyshard.settings import Settings

Ids = Annotated[list[NonNegativeInt], Field(min_length=1)]
# JSON spells these pairs as lists.
Bias = Annotated[tuple[Ids, Annotated[float, Field(allow_inf_nan=True, lt=1e30)]], Strict(False)]
Decay = Annotated[tuple[int, PositiveFloat], Strict(False)]  # the start, and the base


class Penalties(Settings):
    """The rules that change logits before a pick, with transformers' names and meanings."""

    repetition_penalty: PositiveFloat = 1.0
    encoder_repetition_penalty: PositiveFloat = 1.0
    no_repeat_ngram_size: NonNegativeInt = 0
    encoder_no_repeat_ngram_size: NonNegativeInt = 0
    min_length: NonNegativeInt = 0
    min_new_tokens: NonNegativeInt | None = None  # it overrules min_length
    exponential_decay_length_penalty: Decay | None = None
    sequence_bias: list[Bias] = Field(default_factory=list)
    bad_words_ids: list[Ids] = Field(default_factory=list)
    suppress_tokens: list[int] = Field(default_factory=list)
    begin_suppress_tokens: list[int] = Field(default_factory=list)
    forced_bos_token_id: NonNegativeInt | None = None
    forced_eos_token_id: list[NonNegativeInt] = Field(default_factory=list)

    def check(self, vocab_size: int) -> None:
        """Refuse a token that the model lacks."""
        named = {
            "sequence_bias": [token for ids, _ in self.sequence_bias for token in ids],
            "bad_words_ids": [token for ids in self.bad_words_ids for token in ids],
            "forced_bos_token_id": [self.forced_bos_token_id or 0],
            "forced_eos_token_id": self.forced_eos_token_id,
        }
        for key, tokens in named.items():
            check_ids(np.array([0, *tokens]), vocab_size, f"in {key}, the token")


class Stored(Penalties):
    """All the stored settings that we obey."""

    stop_strings: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    decoder_start_token_id: NonNegativeInt | None = None

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        known = {key: x for key, x in values.items() if key in cls.model_fields and x is not None}
        for key in known.keys() & {"forced_eos_token_id", "stop_strings"}:
            if not isinstance(known[key], list):
                known[key] = [known[key]]
        return known


# The settings that we lack, each with what it asks for and the values that ask for nothing.
LACKING: dict[str, tuple[str, list[Any]]] = {
    "num_beams": ("beam search", [1]),
    "constraints": ("constrained beam search", [[]]),
    "force_words_ids": ("constrained beam search", [[]]),
    "penalty_alpha": ("contrastive search", [0]),
    "dola_layers": ("DoLa decoding", []),
    "guidance_scale": ("classifier-free guidance", [1]),
    "watermarking_config": ("a watermark", []),
    "token_healing": ("token healing", [False]),
    "max_time": ("a time limit", []),
}
_NOT_APPLIED = """
    do_sample temperature top_k top_p min_p typical_p max_length max_new_tokens num_beam_groups
    diversity_penalty length_penalty early_stopping num_return_sequences output_scores
    return_dict_in_generate remove_invalid_values
""".split()  # noqa: SIM905
_TOKEN_IDS = {"bos_token_id", "pad_token_id", "decoder_start_token_id"}  # also keys of a model
# The settings for generation that older models keep in config.json.
GENERATION_KEYS = frozenset({*Stored.model_fields, *LACKING, *_NOT_APPLIED} - _TOKEN_IDS)


def generation_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return what transformers reads from config.json if there is no generation_config.json."""
    wanted = GENERATION_KEYS | _TOKEN_IDS
    return {key: value for key, value in config.items() if key in wanted and value is not None}


def read_stored(stored: Mapping[str, Any], vocab_size: int) -> Stored:
    """Parse the settings that a model stores, and refuse a setting that we lack."""
    if stored.get("do_sample") or stored.get("top_k") in (0, 1):  # no contrastive search, then
        stored = {**stored, "penalty_alpha": None}
    with blaming_stored():
        for key, (meaning, neutral) in LACKING.items():
            if stored.get(key) not in [None, *neutral]:
                raise InputError(f"{key} is {stored[key]!r}, and Polyshard lacks {meaning}")
        settings = Stored.parse(stored)
        settings.check(vocab_size)
        start = np.array([settings.decoder_start_token_id or 0])
        check_ids(start, vocab_size, "decoder_start_token_id")
    return settings


@contextmanager
def blaming_stored() -> Iterator[None]:
    """Make an error that is raised inside name the stored settings, and the way around them."""
    try:
        yield
    except InputError as error:
        raise InputError(
            f"the model's stored generation settings cannot be obeyed: {error}. To generate "
            "without them, pass generation_config=False, or --no-generation-config"
        ) from None
