"""Samples cut from tokens, and an order for them that depends on the seed and the step alone."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.base import addressed
from polyshard.core.errors import InputError
from polyshard.core.nn.batch import IGNORE, Sample, within_documents
from polyshard.data.cache import Tokens, tokenise
from polyshard.data.config import DataConfig
from polyshard.data.documents import Encoder, is_plain_text
from polyshard.data.files import find_files
from polyshard.models import Spec
from polyshard.weights.tokenizer import Tokenizer

DEFAULT_SEQ_LEN = 512


@dataclass(frozen=True)
class Samples(Sequence[Sample]):
    """A batch that reads only the samples that are asked for, so each rank reads its own."""

    size: int
    read: Callable[[Array], list[Sample]]  # from places in the batch

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        places = np.array(range(self.size)[index], np.int64)
        return self.read(places) if places.ndim else self.read(places[None])[0]


class Dataset(ABC):
    def __init__(self, tokens: Tokens, length: int, pack: bool) -> None:
        self.tokens, self.length = tokens, length
        self.settings: dict[str, Any] = {"seq_len": length, "pack": pack}  # that shape its samples
        self.notes = [f"{tokens.empty:,} empty row(s) or file(s) left out"] if tokens.empty else []

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sample(self, index: int, number: int) -> Sample:
        """`number` is its place in a batch."""

    def step(self, seed: int, step: int, batch_size: int) -> Samples:
        """The samples of `step`, from 1. Each epoch is a fresh shuffle; a batch may span two."""

        def read(numbers: Array) -> list[Sample]:
            epochs, places = np.divmod((step - 1) * batch_size + numbers, size := len(self))
            order = addressed.shuffled(addressed.mix(addressed.key(seed), epochs), places, size)
            return list(map(self.sample, order.tolist(), numbers.tolist()))

        return Samples(batch_size, read)

    def in_order(self, start: int, most: int) -> Samples:
        size = min(most, len(self) - start)
        return Samples(size, lambda places: [self.sample(i, i) for i in (start + places).tolist()])

    def __str__(self) -> str:
        tokens = self.tokens
        count = len(tokens.ids) + len(tokens.source)
        size = (
            f"{len(self):,} samples of {count:,} tokens in all, from {len(tokens.files):,} file(s)"
        )
        return "; ".join([size, *self.notes])


class Windows(Dataset):
    """Text, cut every `length` tokens. Each token but a document's first is a target once."""

    def __init__(self, tokens: Tokens, length: int, pack: bool) -> None:
        super().__init__(tokens, length, pack)
        # Windows never cross these. Packed, they run on from one document into the next.
        self.edges = np.append(0, tokens.ends[-1:] if pack else tokens.ends)
        self.firsts = np.append(0, np.cumsum(-(-(np.diff(self.edges) - 1) // length)))

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def sample(self, index: int, number: int) -> Sample:
        stretch, ends = np.searchsorted(self.firsts, index, "right") - 1, self.tokens.ends
        start = self.edges[stretch] + (index - self.firsts[stretch]) * self.length
        ids = self.tokens.ids[start : min(start + self.length + 1, self.edges[stretch + 1])]
        first, last = np.searchsorted(ends, [start, start + len(ids) - 1], "right")
        begins = np.zeros(len(ids), np.int64)
        begins[ends[first:last] - start] = ends[first:last] - start
        positions = np.arange(len(ids)) - np.maximum.accumulate(begins)
        targets = within_documents(np.append(ids[1:], IGNORE).astype(np.int64), positions)
        return Sample(number, ids[:-1].astype(np.int64), positions[:-1], targets[:-1])


class Examples(Dataset):
    """One a sample, or packed, as many in a row as fit in `length`."""

    def __init__(
        self,
        tokens: Tokens,
        length: int,
        pack: bool,
        overlong: str,
        limit: str,
        end_tokens: list[int],
    ) -> None:
        super().__init__(tokens, length, pack)
        self.end_tokens = end_tokens
        lengths = longest = np.diff(tokens.ends, prepend=0)
        if len(tokens.source):
            longest = np.maximum(lengths, np.diff(tokens.source_ends, prepend=0))
        dropped = long = longest > length
        if long.any():
            self.settings["overlong"] = overlong
        elif not pack:
            del self.settings["seq_len"]
        if long.any() and overlong == "error":
            raise InputError(
                f"{tokens.place(long.argmax())}: has {longest[long][0]} tokens, more than {limit}, "
                'or set data.overlong to "truncate" or "drop"'
            )
        if overlong == "truncate":
            dropped = long & (tokens.first_targets >= length)  # nothing would be left to predict
        for what, rows in (("truncated", long & ~dropped), ("dropped", dropped)):
            if rows.any():
                self.notes.append(
                    f"{rows.sum():,} row(s) of over {length:,} tokens {what}, "
                    f"the first at {tokens.place(rows.argmax())}"
                )
        self.kept = np.flatnonzero(~dropped)
        if (tokens.first_targets[self.kept] < 0).all():
            self.kept = self.kept[:0]
        self.edges: Sequence[int] = range(len(self.kept) + 1)
        if pack:
            if (offset := tokens.positions[tokens.ends - lengths] > 0).any():
                raise InputError(
                    f"{tokens.place(offset.argmax())}: its position_ids begin above 0, so it would "
                    "join the row before it; leave data.pack out"
                )
            filled = np.append(0, np.minimum(lengths[self.kept], length).cumsum())
            self.edges = edges = [0]
            while edges[-1] < len(self.kept):
                edges.append(int(np.searchsorted(filled, filled[edges[-1]] + length, "right")) - 1)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def sample(self, index: int, number: int) -> Sample:
        tokens, rows = self.tokens, self.kept[self.edges[index] : self.edges[index + 1]]

        def gather(values: Array, ends: Array) -> Array:
            parts = [values[ends[row - 1] if row else 0 : ends[row]][: self.length] for row in rows]
            return np.concatenate(parts, dtype=np.int64)

        ids, positions, targets = (
            gather(values, tokens.ends) for values in (tokens.ids, tokens.positions, tokens.targets)
        )
        if not len(tokens.source):
            return Sample(number, ids, positions, targets)
        source = gather(tokens.source, tokens.source_ends)
        if (last := tokens.source[tokens.source_ends[rows[0]] - 1]) in self.end_tokens:
            source[-1] = last  # a source that is cut still ends as the model expects
        return Sample(
            number, ids, positions, targets, Sample(number, source, np.arange(len(source)), None)
        )


def read_data(
    paths: Sequence[str], config: DataConfig, spec: Spec, tokenizer: Tokenizer | None
) -> Dataset:
    if config.seq_len:
        spec.check_length(config.seq_len, "data.seq_len")
    files = find_files(paths)
    tokens = tokenise(files, Encoder(spec, tokenizer, config.columns, len(files) == 1))
    packed_length = config.seq_len or min(DEFAULT_SEQ_LEN, spec.positions)
    dataset: Dataset
    if not len(tokens.targets):
        dataset = Windows(tokens, packed_length, config.pack is not False)
    elif config.pack and len(tokens.source):
        raise InputError("data.pack is for decoders; pairs are never padded, so leave it out")
    else:
        length = packed_length if config.pack else config.seq_len or spec.positions
        limit = f"the model's {length} positions; shorten the row"
        if length < spec.longest:
            limit = f"data.seq_len ({length}); raise that up to {spec.longest}"
        overlong = config.overlong or ("error" if tokens.given_as_ids else "truncate")
        dataset = Examples(tokens, length, bool(config.pack), overlong, limit, spec.end_tokens)
    if 0 < len(texts := [path for path in files if is_plain_text(path)]) < len(files):
        dataset.notes.append(
            f"{len(texts):,} of the files read as plain text, the first {texts[0]}"
        )
    if len(dataset) == 0 or len(tokens.ids) == len(tokens.ends) > len(tokens.source):
        notes = "".join(f" ({note})" for note in dataset.notes)
        raise InputError(
            f"{', '.join(paths)} has nothing to predict{notes}; give text of 2 tokens or more, or "
            "rows with a label after the first token"
        )
    return dataset
