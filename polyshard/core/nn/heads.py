"""A model's last block, which turns hidden states into predictions or into the step's loss.

The last block is outside sequence parallelism: every tensor-parallel rank has the whole input.
"""

from __future__ import annotations

import numpy as np

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.indices import on_device
from polyshard.core.nn.label_losses import class_losses
from polyshard.core.nn.module import Module


class Head(Module):
    """The base of all heads. By default it predicts a class for each token."""

    shifts_labels = False  # whether a token predicts the next token's label, and not its own

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Return the predictions, or for a batch with targets its share of the step's loss."""
        if batch.step.readout is not None:
            return self.ops.eager(batch.step.readout)(self, hidden, batch)
        if batch.targets is None:
            return self.predict(hidden, batch)
        return self.ops.eager(self._share_of_loss)(hidden, batch)

    def predict(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Return the model's output, which is the same on all tensor-parallel ranks."""
        raise NotImplementedError

    def own_loss(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Return the summed loss of a step that has no objective, as in a call with labels."""
        return self.cross_entropy(hidden, batch)

    def cross_entropy(self, hidden: Tensor, batch: Batch, smoothing: float = 0) -> Tensor:
        """Return the sum of the cross-entropies of the batch's targets."""
        return self.ops.sum(self._class_losses(hidden, batch, smoothing), 0).reshape([])

    def token_losses(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Return the cross-entropy of each of the batch's targets, as [targets, 1] in fp32."""
        return self._class_losses(hidden, batch, smoothing=0)

    def at_targets(self, values: str | Tensor, batch: Batch) -> Tensor:
        """Return the targets' rows of a [tokens, features] tensor, or of a named per-token extra.

        A rank without targets gets one row of zeros.
        """
        ops, rows = self.ops, batch.packed.indices["target_rows"]
        if not isinstance(values, str):
            chosen = ops.take_rows(values, on_device(ops, rows, values))
        elif values in batch.packed.extras:
            array = np.asarray(batch.packed.extras[values])[np.asarray(rows)]
            chosen = ops.tensor(array.reshape(len(rows), -1).astype(np.float32))
        else:
            raise InputError(f"the objective reads {values!r}, which these samples lack; give it")
        return chosen if batch.target_count else chosen * 0.0

    def _class_losses(self, hidden: Tensor, batch: Batch, smoothing: float) -> Tensor:
        scores = self.at_targets(self.predict(hidden, batch), batch)
        classes = np.asarray(batch.packed.indices["target_ids"])
        return class_losses(self.ops, scores, classes, smoothing)

    def _share_of_loss(self, hidden: Tensor, batch: Batch) -> Tensor:
        counts = bool(batch.packed.document_count)  # a batch of fillers does not
        return self._summed_loss(hidden, batch) * (counts / max(batch.step.count, 1))

    def _summed_loss(self, hidden: Tensor, batch: Batch) -> Tensor:
        objective = batch.step.objective
        if objective is None:
            return self.own_loss(hidden, batch)
        return objective.loss(self, self._with_zeros_for_fillers(hidden, batch), batch)

    def _with_zeros_for_fillers(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Return `hidden` in a form that an objective may sum over all rows."""
        packed = batch.packed
        if packed.document_count == len(packed.lengths):
            return hidden
        is_real = packed.cut([packed.document_of_token() < packed.document_count])
        return hidden * self.ops.tensor(is_real[:, None].astype(np.float32), hidden)
