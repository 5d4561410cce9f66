"""The settings for generation that older models keep in config.json."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

GENERATION_KEYS = frozenset(
    """
    do_sample temperature top_k top_p min_p typical_p min_length max_length min_new_tokens
    max_new_tokens max_time stop_strings num_beams num_beam_groups diversity_penalty length_penalty
    early_stopping force_words_ids constraints penalty_alpha dola_layers guidance_scale
    watermarking_config token_healing repetition_penalty encoder_repetition_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size exponential_decay_length_penalty
    sequence_bias bad_words_ids suppress_tokens begin_suppress_tokens forced_bos_token_id
    forced_eos_token_id num_return_sequences output_scores return_dict_in_generate
    remove_invalid_values
    """.split()  # noqa: SIM905
)
_TOKEN_IDS = {"bos_token_id", "pad_token_id", "decoder_start_token_id"}


def generation_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return what transformers reads from config.json if there is no generation_config.json."""
    wanted = GENERATION_KEYS | _TOKEN_IDS
    return {key: value for key, value in config.items() if key in wanted and value is not None}
