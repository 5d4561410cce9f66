"""Conversions, which change a built model by wrapping the products of its projections."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from polyshard.core.batch.batch import Batch
from polyshard.core.nn.module import Module
from polyshard.core.nn.products import Product
from polyshard.core.parallel.mesh import Mesh


class Conversion(Protocol):
    """A feature that is applied to a model after it is built, such as LoRA."""

    def convert(self, layers: Mapping[str, Module], mesh: Mesh, current: CurrentBatch) -> None:
        """Change one block, whose `layers` are given by their paths in the model.

        Any new parameter is declared on `mesh`, and is left unfilled.
        """


@dataclass
class CurrentBatch:
    """The batches that the running block was given, since a projection is called without them.

    Compiled layers read only the flags. A batch that a tracing compiler reaches from a module has
    its lengths built in, so each new length would be compiled anew.
    """

    batches: Sequence[Batch] = ()
    as_base_model: bool = False
    with_dropout: bool = True
    is_conversion_off: bool = False  # for the calls that begin now, whose steps then say so

    @contextmanager
    def without_conversion(self) -> Iterator[None]:
        """Have every pass compute without what a conversion has added to train."""
        before = self.is_conversion_off
        self.is_conversion_off = self.as_base_model = True
        try:
            yield
        finally:
            self.is_conversion_off = self.as_base_model = before

    @contextmanager
    def running(self, batches: Sequence[Batch], compiled: Sequence[Product]) -> Iterator[None]:
        """Surround a block's call. `compiled` has its products if the block is compiled."""
        step = batches[0].step
        self.batches = batches
        self.as_base_model = step.as_base_model
        self.with_dropout = step.dropout != "off"
        try:
            for product in compiled:
                product.before_compiled_call()
            yield
        finally:
            self.batches = ()
            self.as_base_model = self.is_conversion_off
            self.with_dropout = True
            for product in compiled:
                product.after_compiled_call()

    def batch(self, *, of_source: bool) -> Batch | None:
        """Return the block's own batch, or the one that its cross-attention attends to."""
        if not self.batches:
            return None
        if not of_source:
            return self.batches[0]
        return self.batches[1] if len(self.batches) > 1 else self.batches[0].source
