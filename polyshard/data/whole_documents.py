"""The data set of a head that has one prediction for each document."""

from __future__ import annotations

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.batch.sample import IGNORE, Sample
from polyshard.core.errors import InputError
from polyshard.data.cache import Tokens
from polyshard.data.samples import Dataset


class WholeDocuments(Dataset):
    """The `chosen` rows, each a sample of `per_row` documents that have no targets.

    A row with a document of over `length` tokens is dropped, or else refused with `refusal`.
    """

    def __init__(
        self, tokens: Tokens, chosen: Array, per_row: int, length: int, refusal: str | None
    ) -> None:
        self.tokens, self.per_row = tokens, per_row
        self.lengths = np.diff(tokens.ends, prepend=0).reshape(-1, per_row)
        long = chosen & (self.lengths.max(1, initial=0) > length)
        self.kept = np.flatnonzero(chosen & ~long)
        super().__init__(tokens.digest, int(self.lengths[self.kept].sum()), {})
        if not long.any():
            return
        first = tokens.place(long.argmax() * per_row)
        if refusal:
            raise InputError(f"{first}: has {self.lengths[long][0].max()} tokens, {refusal}")
        self.settings |= {"seq_len": length, "overlong": "drop"}
        self.notes.append(
            f"{long.sum():,} row(s) of over {length:,} tokens dropped, the first at {first}"
        )

    def __len__(self) -> int:
        return len(self.kept)

    def sample(self, index: int, place: int) -> Sample:
        tokens, row = self.tokens, self.kept[index]
        lengths = self.lengths[row]
        documents = slice(row * self.per_row, (row + 1) * self.per_row)
        stop = tokens.ends[documents][-1]
        own = slice(stop - lengths.sum(), stop)
        return Sample(
            place,
            tokens.ids[own].astype(np.int64),
            tokens.positions[own].astype(np.int64),
            tuple(lengths.tolist()),
            targets=np.full(lengths.sum(), IGNORE),
            extras={name: np.array(x[own]) for name, x in tokens.token_values.items()},
            document_extras={name: np.array(x[documents]) for name, x in tokens.row_values.items()},
        )
