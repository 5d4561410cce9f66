"""PEFT's trainable tokens: rows that an adapter puts in place of some of a table's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.lora.targets import Modules
from polyshard.weights.peft.config import MERGE, PeftConfig
from polyshard.weights.peft.views import WEIGHTS, View
from polyshard.weights.sources.tensor_files import Header, Index
from polyshard.weights.sources.text_names import TextNames

ROWS = ".token_adapter.trainable_tokens_delta"  # despite its name, it holds their whole values


class Rows(NamedTuple):
    """The trained rows of one table."""

    tokens: list[int]
    values: View

    def equals(self, other: Rows) -> bool:
        return self.tokens == other.tokens and self.values.equals(other.values)

    def put_into(self, table: View) -> View:
        """Return a view of `table` in which these rows replace its own."""
        tokens = np.array(self.tokens)

        def read(index: Index) -> Array:
            rows, columns = index
            block = table.read(index).astype(np.float32)
            is_held = (rows.start <= tokens) & (tokens < rows.stop)
            if is_held.any():
                block[tokens[is_held] - rows.start] = self.values.whole()[is_held, columns]
            return block

        return View(Header(table.header.shape, "F32"), read)


def find_rows(
    stored: Mapping[str, View], config: PeftConfig, modules: Modules, names: TextNames
) -> dict[str, Rows]:
    """Return each table's trained rows. `stored` has the file's, by the table's path.

    Errors continue a sentence that begins with the adapter's name.
    """
    given = config.trainable_token_indices
    if isinstance(given, list):
        given = dict.fromkeys(modules.embeddings[:1] or modules.shared[:1], given) if given else {}
    tokens: dict[str, list[int]] = {}
    for name, indices in given.items():
        tables = [path for path in modules.tieable if path.endswith(names.our_ending(name))]
        if not tables or modules.shared or set(tables) & set(modules.nonlinear):
            raise InputError(
                f"has trainable_token_indices for {name}, which is not supported; {MERGE}"
            )
        tokens |= dict.fromkeys(tables, indices)
    values = dict(stored)
    embedding = next((path for path in modules.embeddings if path in tokens), None)
    if embedding in values and modules.spec.tie_word_embeddings:
        # A tied head shares them, unless it has others of its own.
        for head in modules.heads:
            if tokens.setdefault(head, tokens[embedding]) == tokens[embedding]:
                values.setdefault(head, values[embedding])
    for path in sorted({*tokens, *values}):
        needed = len(tokens.get(path, ())), modules.spec.width
        if path not in values or values[path].header.shape != needed:
            raise InputError(
                f"has trainable_token_indices that do not fit the rows of {path} in its {WEIGHTS}; "
                "use the config that these weights were saved with"
            )
    return {path: Rows(indices, values[path]) for path, indices in tokens.items() if indices}
