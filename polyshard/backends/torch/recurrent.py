"""The recurrent layers' kernels on a GPU, from the package flash-linear-attention (FLA).

The plain forms serve where the package is missing, and any call that it would refuse or get wrong.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from functools import cached_property
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from packaging.version import Version

from polyshard.backends.torch.fused import launching
from polyshard.backends.torch.ragged import optional
from polyshard.core.backend import Backend, Tensor
from polyshard.core.kernels.documents import Documents
from polyshard.core.kernels.recurrence import Operands

NAME = "flash-linear-attention"
_OLDEST = Version("0.6.2")
_CHUNK = 64  # tokens, in all of FLA's kernels that are used here

_bounds: WeakKeyDictionary[Documents, dict[str, Tensor]] = WeakKeyDictionary()


class RecurrentKernels(Backend):
    """The part of the torch backend that calls FLA.

    The convolution of a step stays plain, since FLA keeps its last inputs in another layout.
    """

    def causal_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents
    ) -> Tensor:
        if not self._uses_fla("causal_conv", x, {}):
            return super().causal_conv(x, weight, bias, documents)
        convolve = import_module("fla.modules.causal_conv1d").causal_conv1d
        with launching(NAME, x):
            y, _ = convolve(x[None], weight, bias, activation="silu", **_bounds_of(documents))
        return y[0]

    def recurrence(self, operands: Operands, documents: Documents) -> Tensor:
        # Also without a gradient, so that a recomputation or a reference model rounds alike.
        faults = {
            "has wrong gradients on Hopper before Triton 3.7.1": self._has_hoppers_fault(operands)
        }
        if not self._uses_fla("recurrence", operands.v, _limits(operands) | faults):
            return super().recurrence(operands, documents)
        return _in_chunks(operands, documents)[0]

    def recurrence_prefill(
        self, operands: Operands, documents: Documents, states: Tensor, rows: Tensor
    ) -> Tensor:
        if not self._uses_fla("recurrence_prefill", operands.v, _limits(operands)):
            return super().recurrence_prefill(operands, documents, states, rows)
        y, last = _in_chunks(operands, documents, _states_of(operands, states, rows))
        self.put_rows(states, rows, last.flatten(1))
        return y

    def recurrence_step(self, operands: Operands, states: Tensor, rows: Tensor) -> Tensor:
        if not self._uses_fla("recurrence_step", operands.v, _limits(operands)):
            return super().recurrence_step(operands, states, rows)
        # Each sequence is a row of a batch. That needs nothing from the host, and can be captured.
        initial = _states_of(operands, states, rows)
        y, last = _run("fused_recurrent", operands, lambda x: x[:, None], initial)
        self.put_rows(states, rows, last.flatten(1))
        return y[:, 0]

    def _uses_fla(self, kernel: str, x: Tensor, limits: Mapping[str, bool]) -> bool:
        """Return whether FLA serves a call, none of whose `limits` may hold. Log a new choice."""
        if not (self.on_gpu and is_reachable(x)):
            return False
        # In fp32 its matmuls would use TF32.
        limits = {"is used only in 16 bits": x.itemsize != 2, **limits}
        why = self._fla_obstacle or next((why for why, holds in limits.items() if holds), None)
        choice = f"{kernel}: plain ({NAME} {why})" if why else f"{kernel}: {NAME}"
        if choice not in self._logged_choices:
            self._logged_choices.add(choice)
            logging.getLogger("polyshard").info(choice)
        return why is None

    @cached_property
    def _logged_choices(self) -> set[str]:
        return set()

    @cached_property
    def _fla_obstacle(self) -> str | None:
        """The reason why FLA serves no call on this machine, if there is one."""
        if self.capability < (8, 0):
            return "needs a GPU of compute capability 8.0 or more"
        if not self.is_fused:
            return "needs a machine that can compile"
        if optional("fla.ops") is None:
            return "is not installed"
        if Version(import_module("fla").__version__) < _OLDEST:
            return f"is older than {_OLDEST}"
        return None

    def _has_hoppers_fault(self, operands: Operands) -> bool:
        """Return whether FLA's backward pass would refuse to run, since Triton miscompiles it.

        With TileLang installed, FLA has another kernel for the delta rule.
        """
        if self.capability[0] != 9 or self._fla_obstacle:
            return False
        if not Version("3.4") <= Version(import_module("triton").__version__) < Version("3.7.1"):
            return False
        tilelang = import_module("fla.backends").TileLangBackend
        return operands.beta is None or not tilelang.is_available()


def is_reachable(x: Tensor) -> bool:
    """Return whether Triton's kernels can read a tensor."""
    return bool(x.is_cuda)


def _limits(operands: Operands) -> dict[str, bool]:
    key_dim, value_dim = operands.k.shape[2], operands.v.shape[2]
    return {
        "takes keys up to 256 wide": key_dim > 256,
        "needs head widths that are multiples of 16": bool(key_dim % 16 or value_dim % 16),
    }


def _states_of(operands: Operands, states: Tensor, rows: Tensor) -> Tensor:
    """Return a copy of `states[rows]` as [sequences, heads, key_dim, value_dim]."""
    _, heads, value_dim = operands.v.shape
    return states.index_select(0, rows).view(len(rows), heads, -1, value_dim)


def _in_chunks(
    operands: Operands, documents: Documents, initial: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    y, last = _run("chunk", operands, lambda x: x[None], initial, **_bounds_of(documents))
    return y[0], last


def _run(
    form: str,
    operands: Operands,
    batched: Callable[[Tensor], Tensor],
    initial: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Call one form of FLA's rule. Return the output, and after `initial` states the last ones.

    `batched` turns [tokens, ...] into FLA's [batch, length, ...].
    """
    q, k, v, decay, beta = operands
    q, k = q.to(v.dtype), k.to(v.dtype)  # autocast leaves a norm's results in fp32
    if beta is None:  # Mamba-2's rule is FLA's simple GLA, whose heads cannot share keys
        rule = "simple_gla"
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    else:
        rule, options["beta"] = "gated_delta_rule", batched(beta)
    kernel = getattr(import_module(f"fla.ops.{rule}"), f"{form}_{rule}")
    with launching(NAME, v):
        y, last = kernel(
            *map(batched, (q, k, v)),
            g=batched(decay),
            scale=1.0,
            initial_state=initial,
            output_final_state=initial is not None,
            **options,
        )
    return y, last


def _bounds_of(documents: Documents) -> dict[str, Tensor]:
    """Return the arguments that tell FLA of the documents, the same tensors for every layer.

    Without each chunk's document and number, FLA sends them in a copy that makes the host wait. For
    simple GLA it does so all the same, once for these tensors.
    """
    if documents not in _bounds:
        starts = np.arange(0, documents.lengths.max(), _CHUNK)
        chunks = np.argwhere(starts < documents.lengths[:, None]).copy()  # row by row in memory
        _bounds[documents] = {
            "cu_seqlens": documents.bounds,
            "cu_seqlens_cpu": torch.from_numpy(documents.on_host),
            "chunk_indices": documents.ops.tensor(chunks, documents.bounds),
        }
    return _bounds[documents]
