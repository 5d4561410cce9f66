"""AdamW on a rank's share of the parameters."""

from __future__ import annotations

from collections.abc import Sequence

from polyshard.core.backend import AdamStep, Backend, Tensor


class AdamW:
    """Decays matrices only: biases and norm weights are left alone."""

    def __init__(
        self,
        ops: Backend,
        parameters: Sequence[Tensor],
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
    ) -> None:
        self.ops = ops
        self.parameters = parameters
        self.betas, self.eps, self.weight_decay = betas, eps, weight_decay
        self.count = 0
        self.means = [ops.zeros(p.shape, p) for p in parameters]
        self.squares = [ops.zeros(p.shape, p) for p in parameters]

    def step(self, lr: float, grad_scale: float = 1.0) -> None:
        """Apply the gradients, times `grad_scale`, and free them."""
        ops = self.ops
        self.count += 1
        grads = [ops.grad(p) for p in self.parameters]
        rows = list(zip(self.parameters, grads, self.means, self.squares, strict=True))
        for is_matrix, decay in ((True, self.weight_decay), (False, 0.0)):
            if chosen := [r for r in rows if r[1] is not None and (r[0].ndim > 1) == is_matrix]:
                params, gradients, means, squares = map(list, zip(*chosen, strict=True))
                step = AdamStep(self.count, lr, self.betas, self.eps, decay, grad_scale)
                with ops.no_grad():
                    ops.adamw(params, gradients, means, squares, step)
        for p in self.parameters:
            ops.set_grad(p, None)
