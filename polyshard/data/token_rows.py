"""Tokenised documents, and the rows that give their ids directly."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.batch.sample import IGNORE, shift, within_documents
from polyshard.core.errors import InputError
from polyshard.core.nn.layers import check_ids
from polyshard.data.columns import Row
from polyshard.data.layouts import MASKS
from polyshard.models import Spec
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec


@dataclass(frozen=True)
class Document:
    """The tokens of a plain text, which are all targets, or of an example with its `targets`."""

    ids: Array
    targets: Array | None = None
    positions: Array | None = None
    source: Array | None = None
    given_as_ids: bool = False
    continues: bool = False  # the next document holds more of the same long text
    # Where each text ends, if this is a block of Megatron texts, whose ids stay in their own file.
    ends: Array | None = None


def from_ids(row: Row, spec: Spec) -> Document:
    """Check a row that gives `input_ids`, and return its document."""
    ids = _integers(row, "input_ids")
    if "attention_mask" in row and not _mask(row, "attention_mask", len(ids)).all():
        raise InputError(
            "has padding in its attention_mask; rows may differ in length, so remove it"
        )
    is_pair = isinstance(spec, EncoderDecoderSpec)
    if is_pair and ("labels" not in row or row.keys() & {"position_ids", "seq_lengths", *MASKS}):
        raise InputError("an encoder-decoder's row has labels, and no position_ids or loss mask")
    labels = ids
    if "labels" in row:
        labels = _integers(row, "labels", length=None if is_pair else len(ids))
    check_ids(ids, spec.vocab_size, "token id")
    check_ids(labels[labels != IGNORE], spec.vocab_size, "label")
    if isinstance(spec, EncoderDecoderSpec):
        return Document(spec.shift_right(labels), labels, source=ids, given_as_ids=True)
    for name in row.keys() & MASKS:
        labels = np.where(_mask(row, name, len(ids)), labels, IGNORE)
    if (positions := _positions(row, len(ids))) is None:
        return Document(ids, shift(labels), given_as_ids=True)
    spec.check_length(positions.max() + 1, "the length that its position_ids reach")
    return Document(ids, within_documents(shift(labels), positions), positions, given_as_ids=True)


def _positions(row: Row, length: int) -> Array | None:
    if "position_ids" in row:
        positions = _integers(row, "position_ids", length)
        if positions.min() < 0:
            raise InputError("has negative position_ids; count each document's from 0")
        return positions
    if "seq_lengths" not in row:
        return None
    lengths = _integers(row, "seq_lengths")
    if lengths.min() < 1 or lengths.sum() != length:
        raise InputError(f"its seq_lengths do not add up to its {length} input_ids; correct them")
    return np.concatenate([np.arange(each) for each in lengths])


def _mask(row: Row, key: str, length: int) -> Array:
    values = row[key]
    if not isinstance(values, list) or not all(value in (0, 1) for value in values):
        raise InputError(f"{key} must be a list of zeros and ones")
    return _integers({key: list(map(int, values))}, key, length) == 1  # type: ignore[no-any-return]


def _integers(row: Row, key: str, length: int | None = None) -> Array:
    values = row[key]
    if (
        not isinstance(values, list)
        or set(map(type, values)) != {int}
        or max(max(values), -min(values)) >= 1 << 31
    ):
        raise InputError(f"{key} must be a list of one or more integers, such as [1, 2, 3]")
    if length not in (None, len(values)):
        raise InputError(f"has {len(values)} {key} for {length} input_ids; give one for each")
    return np.array(values, np.int64)
