"""NF4's kernels on a GPU, as operators that launch those of `nf4_triton.py`.

The plain `dequantise` makes several passes in int32 and fp32. This one reads the packed rows once,
and writes nothing but the matrix. A product with few rows, as in decoding, writes no matrix at all,
and does not read the experts that have no rows.
"""

from __future__ import annotations

import functools
import math

import torch

from polyshard.backends.torch.fused import launching
from polyshard.core import nf4
from polyshard.core.backend import Tensor

_ROWS, _WORDS = 4, 32  # of a tile, which gives each of a program's threads one word
_SIDE = 16  # the shortest side of a tile that Triton multiplies


def takes(packed: Tensor) -> bool:
    """Return whether the kernels serve these packed rows."""
    return not packed.is_cpu


def multiplies(x: Tensor, groups: int, capability: tuple[int, int]) -> bool:
    """Return whether `multiply` serves `x`, whose rows are shared among so many matrices."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cuda"):
        return False
    has_few_rows = x.ndim == 2 and 0 < len(x) <= _SIDE * groups
    return has_few_rows and x.itemsize <= 4 and capability >= (8, 0)


def _dequantise(packed: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    from polyshard.backends.torch import nf4_triton  # only a GPU's build of torch has Triton

    out = _matrix_for(packed, columns, dtype)
    tiles = math.ceil(len(packed) / _ROWS) * math.ceil(columns / (8 * _WORDS))
    with launching("NF4's kernel", packed):
        nf4_triton.dequantise[(tiles,)](
            *_operands(packed), out, *out.shape, _is_shifted(packed, columns), _ROWS, _WORDS
        )
    return out


def _multiply(x: Tensor, packed: Tensor, counts: Tensor | None) -> Tensor:
    """Return `x @ matrix.T`, or with `counts` the grouped matmul. The host does not wait."""
    from polyshard.backends.torch import nf4_triton

    out, ends = _product_for(x, packed, counts), None if counts is None else counts.cumsum(0)
    (tokens, height), columns = out.shape, x.shape[1]
    tensors = *_operands(packed), x.contiguous(), ends, out
    with launching("NF4's kernel", packed):
        nf4_triton.multiply[math.ceil(height / _SIDE), len(packed) // height](
            *tensors, tokens, height, columns, _is_shifted(packed, columns), _SIDE, _WORDS
        )
    return out


def _matrix_for(packed: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return packed.new_empty([len(packed), columns], dtype=dtype)


def _product_for(x: Tensor, packed: Tensor, counts: Tensor | None) -> Tensor:
    return x.new_empty([len(x), len(packed) // (1 if counts is None else len(counts))])


def _is_shifted(packed: Tensor, columns: int) -> bool:
    return bool(packed.shape[1] == nf4.row_bytes(columns, is_shifted=True))


def _operands(packed: Tensor) -> tuple[Tensor, Tensor]:
    return packed.contiguous().view(torch.int32), _codes(packed.device)


@functools.cache
def _codes(device: torch.device) -> Tensor:
    """Return the 16 codes on a device. A capture finds them there, since it follows a warm-up."""
    return torch.tensor(nf4.CODES, device=device)


dequantise = torch.library.custom_op(
    "polyshard::dequantise",
    _dequantise,
    mutates_args=(),
    schema="(Tensor packed, SymInt columns, ScalarType dtype) -> Tensor",
)
dequantise.register_fake(_matrix_for)

multiply = torch.library.custom_op(
    "polyshard::nf4_matmul",
    _multiply,
    mutates_args=(),
    schema="(Tensor x, Tensor packed, Tensor? counts) -> Tensor",
)
multiply.register_fake(_product_for)
