"""A student's and a teacher's output projections, fused with the divergence between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from polyshard.core.backend import Tensor
from polyshard.core.group import Group
from polyshard.core.joining import padded
from polyshard.core.kernels.divergence import DivergenceOptions
from polyshard.core.nn.chunked_loss import Chunks
from polyshard.core.nn.loss import log_sum_exp_of_ranks


class FactoredLogits(NamedTuple):
    """One rank's columns of some logits, as the two matrices whose product they are."""

    hidden: Tensor  # a row for each target
    weight: Tensor  # a row for each column, and perhaps further rows that are left out
    columns: int
    cap: float | None  # the logits are cap * tanh(product / cap)


@dataclass(frozen=True, kw_only=True)
class DivergenceChunks(Chunks):
    """Chunks whose loss is the divergence from a teacher, over the columns that the teacher has."""

    teacher: FactoredLogits
    beta: float
    tp: Group

    def one(
        self, hidden: Tensor, weight: Tensor, start: int, with_gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        ops, teacher = self.ops, self.teacher
        rows = slice(start, min(start + self.size, hidden.shape[0]))
        options = DivergenceOptions(
            beta=self.beta,
            cap=self.softmax.cap,
            teacher_cap=teacher.cap,
            log_sum_exp_of_ranks=self._log_sum_exp_of_ranks,
            sum_of_ranks=self.tp.all_reduce,
            padding=weight.shape[0] - teacher.columns,
        )
        logits = self._logits(hidden[rows], weight)
        teachers = self._logits(teacher.hidden[rows], teacher.weight)
        losses, grad = ops.divergence(logits, teachers, options, with_gradient)
        return losses, None if grad is None else padded(ops, grad, 1, weight.shape[0])

    def _logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        logits, columns = self.ops.linear(hidden, weight), self.teacher.columns
        return logits if weight.shape[0] == columns else logits[:, :columns]

    def _log_sum_exp_of_ranks(self, lse: Tensor) -> Tensor:
        if self.tp.size == 1:
            return lse
        return log_sum_exp_of_ranks(self.ops, self.tp.all_gather(lse)).reshape([-1, 1])
