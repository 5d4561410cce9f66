"""A check that a frozen head can emit the data's target tokens.

A token wins only where its row of the head gives the highest logit. A row that is zero, the mean of
the others or the same as another never does, whatever the layers below it learn.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.core.machine import heap
from polyshard.core.pipeline.placement import Frozen
from polyshard.data.samples import Dataset
from polyshard.lora.targets import Modules
from polyshard.models.freezing import is_matched
from polyshard.tokenization.tokenizer import Tokenizer
from polyshard.weights.sources.store import Weights

_COLUMNS = 64  # enough to tell the head's rows apart. The whole head may take gigabytes
# Rows are alike if they differ by less than this share of a usual row. SmolLM2's reserved tokens
# differ by 0.0001, and LoRA does learn its base model's <|im_end|>, at 0.015.
_ALIKE = 1e-3
_NAMED = 5  # the most tokens that the error lists


def check_head(
    weights: Weights,
    frozen: Frozen,
    patterns: Sequence[str],
    tokenizer: Tokenizer | None,
    data: Dataset,
) -> None:
    """Refuse a run whose frozen head cannot emit a target. `patterns` are `train.freeze`."""
    head = next((block for block in weights.spec.blocks() if block.path == "lm_head"), None)
    if not head:
        return
    name = f"{head.name}.weight"
    if name not in frozen.parameters:
        return
    adapter = weights.adapter
    if adapter and head.path in adapter.ranks and head.path not in frozen.blocks:
        return
    targets = np.unique(np.concatenate([tokens.predicted for tokens in data.sources]))
    added = tokenizer.added if tokenizer else ()
    untrained = _untrained(weights, name, targets, added)
    if not untrained:
        return
    shown = [_shown(token, tokenizer) for token in untrained[:_NAMED]]
    if len(untrained) > _NAMED:
        shown.append(f"{len(untrained) - _NAMED:,} more")
    freezing = [
        x for x in patterns if is_matched(name, [x]) or is_matched(f"{head.path}.weight", [x])
    ]
    fixes = [f"take {', '.join(map(repr, freezing))} out of train.freeze"] if freezing else []
    if adapter and not adapter.owns(name) and head.path not in adapter.ranks:
        fixes.append(_adapter_fix(weights))
    raise InputError(
        f"the data teaches the model to emit {', '.join(shown)}, and it cannot learn that: such "
        f"a token is new or was never trained in {head.path}, which this run freezes; "
        + ", and ".join(fixes)
    )


@heap.without_growing()
def _untrained(weights: Weights, name: str, targets: Array, added: Sequence[int]) -> list[int]:
    """Return the targets whose rows are new, zero, the mean, or like another row."""
    place = weights.places[name]
    store, stored = place
    size, width = place.header.shape
    size = min(size, weights.spec.vocab_size)
    rows = store.read(stored, (slice(0, size), slice(0, min(width, _COLUMNS)))).astype(np.float32)
    norms = np.linalg.norm(rows, axis=1)
    tolerance = _ALIKE * np.median(norms)
    mean = rows.mean(axis=0, dtype=np.float64).astype(np.float32)
    is_untrained = (norms <= tolerance) | (np.linalg.norm(rows - mean, axis=1) <= tolerance)
    padding = weights.spec.pad_token_id
    if padding is not None and padding < size:
        is_untrained[padding] = False  # every model starts with this one zero row
    row_bytes = np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}")[:, 0]
    _, group_of_row, group_sizes = np.unique(row_bytes, return_inverse=True, return_counts=True)
    is_untrained |= group_sizes[group_of_row] > 1
    old, new = targets[targets < size], targets[targets >= size]
    for token in np.intersect1d(old, added):  # reserved rows drift apart a little in pretraining
        candidates = rows[np.abs(norms - norms[token]) <= tolerance]
        distances = np.linalg.norm(candidates - rows[token], axis=1)
        is_untrained[token] |= (distances <= tolerance).sum() > 1
    return [*old[is_untrained[old]].tolist(), *new.tolist()]


def _shown(token: int, tokenizer: Tokenizer | None) -> str:
    if tokenizer and token < tokenizer.vocab_size:
        return f"{tokenizer.spell([token], [])[0]!r} (token {token})"
    return f"token {token}"


def _adapter_fix(weights: Weights) -> str:
    """Return the advice that makes a LoRA run train its embeddings and its head."""
    assert weights.adapter is not None
    modules = Modules(weights.spec)
    tables = [x for x in modules.embeddings if x not in weights.adapter.ranks]
    paths = {*weights.adapter.also_train, *tables, *modules.heads}
    setting = f"'lora.also_train={json.dumps(modules.short_names(paths, by_letters=True))}'"
    if weights.store.adapter:
        return f"merge the adapter with `polyshard export`, and start from that with {setting}"
    return f"set {setting}"
