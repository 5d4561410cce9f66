"""Tokenised documents, and the rows that give their ids directly."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.batch.sample import IGNORE, shift, within_documents
from polyshard.core.errors import InputError
from polyshard.core.nn.layers import check_ids
from polyshard.data.columns import Row, ignore_column_hint
from polyshard.data.layouts import MASKS
from polyshard.models import Spec
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec
from polyshard.tokenization.tokenizer import common_length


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
    # The values that become a sample's `document_extras` and `extras`. A plain text has a single
    # one of the latter for all its tokens.
    row_values: Mapping[str, Array] = field(default_factory=dict)
    token_values: Mapping[str, Array] = field(default_factory=dict)
    record: bytes | None = None  # the rest of a prompt's row


def without_targets(ids: Array, token_values: Mapping[str, Array] | None = None) -> Document:
    """Return a prompt, or the document of a head that predicts for the whole of it."""
    return Document(ids, np.full(len(ids), IGNORE), token_values=token_values or {})


def whole_from_ids(row: Row, columns: Sequence[str], spec: Spec) -> list[Document]:
    """Check a row that has a whole document's ids in each of `columns`, and return those."""
    if unused := sorted(row.keys() & {"position_ids", "seq_lengths", *MASKS}):
        raise InputError(
            f"has {unused[0]}, and is one document with one label; remove that column, "
            + ignore_column_hint(unused[0])
        )
    documents = []
    for name in columns:
        ids = _unpadded_ids(row, name)
        check_ids(ids, spec.vocab_size, "token id")
        documents.append(replace(without_targets(ids), given_as_ids=True))
    return documents


def truncated(document: Document, limit: int, closing: Sequence[int]) -> Document:
    """Cut a document without targets. It keeps the `closing` tokens at its end, or its last one."""
    ids = document.ids
    end = min(max(1, common_length(ids[::-1].tolist(), closing[::-1])), limit)
    kept = np.r_[: limit - end, len(ids) - end : len(ids)]
    values = {name: x[kept] for name, x in document.token_values.items()}
    return replace(document, ids=ids[kept], targets=np.full(limit, IGNORE), token_values=values)


def unshifted_from_ids(row: Row, spec: Spec, classes: int) -> Document:
    """Check a row in which each token has its own label, below `classes`, and return it."""
    ids = _unpadded_ids(row, "input_ids")
    if "labels" not in row:
        raise InputError(
            f"has no labels, and this {spec.model_type} would only learn to copy its input; give "
            f"a label for each token, with {IGNORE} where there is no loss"
        )
    labels = _integers(row, "labels", len(ids))
    check_ids(ids, spec.vocab_size, "token id")
    if len(outside := labels[(labels != IGNORE) & ((labels < 0) | (labels >= classes))]):
        raise InputError(
            f"has the label {outside[0]}, and the model has {classes} outputs; give labels from 0 "
            f"to {classes - 1}, or {IGNORE}"
        )
    return Document(ids, _masked(row, labels), _positions(row, len(ids), spec), given_as_ids=True)


def from_ids(row: Row, spec: Spec) -> Document:
    """Check a row that gives `input_ids`, and return its document."""
    ids = _unpadded_ids(row, "input_ids")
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
    targets = shift(_masked(row, labels))
    if (positions := _positions(row, len(ids), spec)) is None:
        return Document(ids, targets, given_as_ids=True)
    return Document(ids, within_documents(targets, positions), positions, given_as_ids=True)


def prompt_from_ids(row: Row, spec: Spec) -> Array:
    """Return the ids before the last answer of a row of ids, or all if it marks no answer.

    An answer is a run of tokens that have a loss, or what the two documents of a pair do not share.
    """
    if "input_ids" not in row:
        chosen, rejected = (_integers(row, name) for name in ("chosen_ids", "rejected_ids"))
        return chosen[: common_length(chosen.tolist(), rejected.tolist())]
    ids = _unpadded_ids(row, "input_ids")
    if isinstance(spec, EncoderDecoderSpec):
        return ids
    positions = _given_positions(row, len(ids))
    if positions is not None and (positions != np.arange(len(ids))).any():
        raise InputError(
            "has packed documents, or positions that do not count from 0; give each prompt a row "
            "of its own, without position_ids and seq_lengths"
        )
    labels = _integers(row, "labels", len(ids)) if "labels" in row else ids
    has_loss = _masked(row, labels) != IGNORE
    starts = np.flatnonzero(has_loss[1:] & ~has_loss[:-1]) + 1
    return ids[: starts[-1]] if len(starts) else ids


def _unpadded_ids(row: Row, key: str) -> Array:
    ids = _integers(row, key)
    if "attention_mask" in row and not _mask(row, "attention_mask", len(ids)).all():
        raise InputError(
            "has padding in its attention_mask; rows may differ in length, so remove it"
        )
    return ids


def _masked(row: Row, labels: Array) -> Array:
    """Return the labels without those that a mask of the row leaves out."""
    for name in row.keys() & MASKS:
        labels = np.where(_mask(row, name, len(labels)), labels, IGNORE)
    return labels


def _positions(row: Row, length: int, spec: Spec) -> Array | None:
    positions = _given_positions(row, length)
    if positions is not None:
        spec.check_length(positions.max() + 1, "the length that its position_ids reach")
    return positions


def _given_positions(row: Row, length: int) -> Array | None:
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
