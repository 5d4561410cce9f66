"""What an attention kernel is, and what it is asked before it is chosen."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from polyshard.core.attention.call import Call, Dense
from polyshard.core.backend import Backend, Tensor

TILE = 256  # tokens


class Needs(NamedTuple):
    """The features of a call that not every kernel has."""

    dtype: str  # such as "bfloat16"
    head_dim: int
    backward: bool
    bias: bool
    dropout: bool
    portable_dropout: bool
    cached: bool
    offset_causal: bool  # a causal mask over fewer queries than keys
    regular: bool = False  # of a shape that recurs: no cache, and one length in whole tiles

    @classmethod
    def of(cls, ops: Backend, call: Call) -> Needs:
        sequences, inputs = call.sequences, (call.q, call.k, call.v, call.bias)
        return cls(
            dtype=str(call.q.dtype).rpartition(".")[2],
            head_dim=call.q.shape[-1],
            backward=ops.is_recording()
            and any(x is not None and ops.requires_grad(x) for x in inputs),
            bias=call.bias is not None,
            dropout=call.dropout is not None,
            portable_dropout=call.dropout is not None and call.dropout.native_seed is None,
            cached=sequences.slots is not None,
            offset_causal=sequences.is_offset_causal,
            regular=sequences.slots is None and _is_regular(sequences.queries + sequences.keys),
        )


def _is_regular(lengths: tuple[int, ...]) -> bool:
    # Branches, which give a tracing compiler a constant even where the lengths are symbols.
    for length in lengths:  # noqa: SIM110
        if length % TILE or length != lengths[0]:
            return False
    return True


class Kernel(ABC):
    name: ClassVar[str]

    def __init__(self, ops: Backend) -> None:
        self.ops = ops

    @abstractmethod
    def limits(self, needs: Needs) -> dict[str, bool]:
        """Each reason that it could have to refuse a call, and whether that reason holds."""

    def __call__(self, call: Call) -> Tensor:
        """[queries, heads, dim]. A kernel that takes ragged sequences itself overrides this."""
        outputs = [self.dense(run).reshape([-1, *call.q.shape[1:]]) for run in call.runs(self.ops)]
        return self.ops.concat(outputs, 0) if len(outputs) > 1 else outputs[0]

    def dense(self, call: Dense) -> Tensor:
        raise NotImplementedError


def flash_limits(ops: Backend, needs: Needs) -> dict[str, bool]:
    """What holds for every framework's build of FlashAttention 2."""
    widths = range(8, 257, 8)
    return {
        "needs a GPU of compute capability 8.0 or more": ops.capability < (8, 0),
        "needs fp16 or bf16": needs.dtype not in ("float16", "bfloat16"),
        "needs a head width that is a multiple of 8, up to 256": needs.head_dim not in widths,
        "takes no bias": needs.bias,
        "cannot apply portable dropout": needs.portable_dropout,
    }
