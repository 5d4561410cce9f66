"""The divergence from a teacher with few temporaries of the logits' size, on a CPU and a GPU."""

from __future__ import annotations

import math

import torch
from torch.nn import functional as F

from polyshard.backends.torch.fused import capped, compiled_operator, logit_moments, wide
from polyshard.core.backend import Tensor
from polyshard.core.kernels.divergence import TINY, DivergenceOptions


def in_place(
    logits: Tensor, teachers: Tensor, options: DivergenceOptions, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Turn the two sets of logits into S and Q, and S into the gradient."""
    beta, cap, summed = options.beta, options.cap, options.sum_of_ranks
    s, q = _cap_(wide(logits), cap), _cap_(wide(teachers), options.teacher_cap)
    slope = (s / cap).square_().neg_().add_(1) if cap and with_gradient else None
    tops = [x.amax(-1, keepdim=True) for x in (s, q)]
    gap = s.sub_(tops[0]) - q.sub_(tops[1])
    gap.add_(_softmax_(s, tops[0], options) - _softmax_(q, tops[1], options))

    if beta == 0:
        losses, grad = -summed(gap.mul_(q).sum(-1, keepdim=True)), s.sub_(q)
    else:
        of_teacher: Tensor = 0
        if beta < 1:  # the gap is then from M, and has its factor in the loss
            m = torch.lerp(s.add_(TINY), q.add_(TINY), beta, out=gap)
            of_teacher = summed((q / m).log_().mul_(q).sum(-1, keepdim=True)) * beta
            gap = torch.div(s, m, out=m).log_().mul_(1 - beta)
        of_student = summed(torch.mul(gap, s, out=q).sum(-1, keepdim=True))
        losses, grad = of_student + of_teacher, s.mul_(gap.sub_(of_student))
    if not with_gradient:
        return losses, None
    return losses, (grad if slope is None else grad.mul_(slope)).to(logits.dtype)


def _cap_(x: Tensor, cap: float | None) -> Tensor:
    return x.div_(cap).tanh_().mul_(cap) if cap else x


def _softmax_(shifted: Tensor, top: Tensor, options: DivergenceOptions) -> Tensor:
    """Turn logits less their `top` into probabilities. Return what makes them log-probabilities."""
    log_total = shifted.exp_().sum(-1, keepdim=True).log_()
    lse = top + log_total
    offset = lse - options.log_sum_exp_of_ranks(lse) - log_total
    shifted.mul_(offset.exp())
    return offset


def fused(
    logits: Tensor, teachers: Tensor, options: DivergenceOptions, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Compute the loss and its gradient in three passes over the logits, in their own type.

    The ranks exchange their rows' statistics between the passes.
    """
    caps = options.cap or 0.0, options.teacher_cap or 0.0
    moments = map(logit_moments, (logits, teachers), caps)
    lses = (options.log_sum_exp_of_ranks(each[:, :1]) for each in moments)
    arguments = logits, teachers, *lses, float(options.beta), *caps
    sums = options.sum_of_ranks(divergence_sums(*arguments))
    losses = sums.sum(-1, keepdim=True)
    if not with_gradient:
        return losses, None
    return losses, divergence_gradient(*arguments, sums, options.padding)


_BOTH = (
    "Tensor logits, Tensor teachers, Tensor lse, Tensor teacher_lse, float beta, float cap, "
    "float teacher_cap"
)


@compiled_operator(f"({_BOTH}) -> Tensor")
def divergence_sums(
    logits: Tensor,
    teachers: Tensor,
    lse: Tensor,
    teacher_lse: Tensor,
    beta: float,
    cap: float,
    teacher_cap: float,
) -> Tensor:
    """Return the loss's sum weighted by S and its sum weighted by Q, as [rows, 2]."""
    log_s, log_q = capped(logits, cap) - lse, capped(teachers, teacher_cap) - teacher_lse
    of_student = log_s.exp() * _terms(log_s - log_q, beta)
    of_teacher = log_q.exp() * _terms(log_q - log_s, 1 - beta)
    return torch.stack([of_student.sum(-1), of_teacher.sum(-1)], 1)


@compiled_operator(f"({_BOTH}, Tensor sums, int padding) -> Tensor")
def divergence_gradient(
    logits: Tensor,
    teachers: Tensor,
    lse: Tensor,
    teacher_lse: Tensor,
    beta: float,
    cap: float,
    teacher_cap: float,
    sums: Tensor,
    padding: int,
) -> Tensor:
    """Return the gradient of the loss in the logits' type, with `padding` more columns."""
    x = capped(logits, cap)
    log_s, log_q = x - lse, capped(teachers, teacher_cap) - teacher_lse
    if beta == 0:
        grad = log_s.exp() - log_q.exp()
    else:
        grad = log_s.exp() * (_terms(log_s - log_q, beta) - sums[:, :1])
    grad = (grad * (1 - (x / cap).square()) if cap else grad).to(logits.dtype)
    return F.pad(grad, (0, padding)) if padding else grad


def _terms(gap: Tensor, beta: float) -> Tensor:
    """Return what S multiplies in the loss, given log S - log Q.

    With the opposite `gap` and 1 - beta, it is what Q multiplies.
    """
    if beta in (0, 1):
        return gap * beta
    log_s_over_m = F.logsigmoid(gap + math.log((1 - beta) / beta)) - math.log(1 - beta)
    return log_s_over_m * (1 - beta)
