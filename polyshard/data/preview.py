"""The summary's account of a data set: its files and columns, and one sample."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.batch.sample import IGNORE, LABELS, Sample
from polyshard.data.columns import brief
from polyshard.data.files import Files
from polyshard.data.formats.readers import is_plain_text
from polyshard.tokenization.tokenizer import Tokenizer

_NAMED = 12  # files or columns in a list
_SEGMENTS, _CHARACTERS = 12, 300  # of a sample, and of each of its segments


def inventory(files: Files, columns: Mapping[str, bool]) -> list[str]:
    """Return the lines that list the files and columns that are used and ignored."""
    used = [repr(name) for name, is_used in columns.items() if is_used]
    ignored = [repr(name) for name, is_used in columns.items() if not is_used]
    texts = [path for path in files.used if is_plain_text(path)]
    lists: dict[str, Sequence[object]] = {
        "files used": files.used,
        "files read as plain text": texts if len(texts) < len(files.used) else (),
        "files ignored": files.ignored,
        "columns used": used,
        "columns ignored": ignored,
    }
    return [f"{title}: {_listed(names)}" for title, names in lists.items() if names]


def _listed(names: Sequence[object]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(map(str, names[:_NAMED])) + more


def marked_sample(sample: Sample, tokenizer: Tokenizer | None) -> str:
    return f"a sample, with its targets in \u27e6\u27e7: {_marked(sample, tokenizer)}"


def shown_prompt(ids: Array, tokenizer: Tokenizer | None) -> str:
    return f"the first prompt: {_shown(ids, np.zeros(len(ids), bool), tokenizer)}"


def prompt_with_columns(sample: Sample, tokenizer: Tokenizer | None) -> str:
    shown = shown_prompt((sample.source or sample).input_ids, tokenizer)
    cells = [f"{name}={brief(value)}" for name, value in sample.row.columns.items()]
    return f"{shown}\n    with the columns {_listed(cells)}" if cells else shown


def marked_pair(pair: Sample, tokenizer: Tokenizer | None) -> str:
    chosen, rejected = (_marked(pair.document(i), tokenizer) for i in range(2))
    return (
        f"a pair, with its targets in \u27e6\u27e7:\n    chosen: {chosen}\n    rejected: {rejected}"
    )


def unshifted_sample(sample: Sample, tokenizer: Tokenizer | None) -> str:
    text = _shown(sample.input_ids, np.asarray(sample.targets != IGNORE), tokenizer)
    return f"a sample, with the tokens that have labels in \u27e6\u27e7: {text}"


def whole_sample(sample: Sample, tokenizer: Tokenizer | None, names: Sequence[str] | None) -> str:
    """Spell a comparison's two documents, or a labelled one. `names` are those of the classes."""
    documents = np.split(sample.input_ids, sample.lengths[:-1])
    texts = [_shown(ids, np.zeros(len(ids), bool), tokenizer) for ids in documents]
    if len(texts) == 2:
        return f"a pair:\n    chosen: {texts[0]}\n    rejected: {texts[1]}"
    label = sample.document_extras[LABELS][0]
    shown = names[label] if names and not label.ndim else label.tolist()
    return f"a sample, with the label {brief(shown)}: {texts[0]}"


def _marked(sample: Sample, tokenizer: Tokenizer | None) -> str:
    """Spell a sample, with brackets around its targets."""
    assert sample.targets is not None
    is_target = sample.targets != IGNORE
    if sample.source:
        source = sample.source.input_ids
        read = _shown(source, np.zeros(len(source), bool), tokenizer)
        text = f"{read} -> {_shown(sample.targets[is_target], is_target[is_target], tokenizer)}"
    else:
        following = np.where(is_target, sample.targets, np.roll(sample.input_ids, -1))
        length = len(following) + is_target[-1]
        ids = np.append(sample.input_ids[0], following)[:length]
        text = _shown(ids, np.append(False, is_target)[:length], tokenizer)
    return text


def _shown(ids: Array, is_target: Array, tokenizer: Tokenizer | None) -> str:
    cuts = (np.flatnonzero(np.diff(is_target)) + 1).tolist()
    is_cut = len(cuts) >= _SEGMENTS
    if is_cut:
        ids, cuts = ids[: cuts[_SEGMENTS - 1]], cuts[: _SEGMENTS - 1]
    if tokenizer and ids.max(initial=0) < tokenizer.vocab_size:
        texts, gap = tokenizer.spell(ids.tolist(), cuts), ""
    else:
        texts, gap = [" ".join(map(str, part)) for part in np.split(ids, cuts)], " "
    shown = []
    for start, text in zip([0, *cuts], texts, strict=True):
        if len(text) > _CHARACTERS:
            text = f"{text[: _CHARACTERS // 2]} ... {text[-_CHARACTERS // 2 :]}"
        shown.append(f"\u27e6{text}\u27e7" if is_target[start : start + 1].any() else text)
    return gap.join(shown).replace("\n", "\\n") + (" ..." if is_cut else "")
