"""The load-balancing loss, taken for each document and layer so that no layout changes it.

For one document, let f be each expert's share of its tokens' choices, and P each expert's mean
probability. The loss is experts x sum(f x P), which is 1 when the load is even.
"""

import numpy as np

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.indices import on_device
from polyshard.core.parallel.mesh import Mesh

BALANCE_LOSS = "balance_loss"  # the name of its metric


def report_balance(mesh: Mesh, path: str, probs: Tensor, chosen: Tensor, batch: Batch) -> None:
    """Give `batch` one router's loss and load. `probs` is [tokens, experts], with rows of sum 1."""
    ops, step, packed = mesh.backend, batch.step, batch.packed
    count, experts = packed.document_count, probs.shape[1]
    assert step.balancing is not None
    weight, terms = step.balancing
    probs = probs if weight else ops.detach(probs)
    if packed.shares_rows:  # a shared prompt belongs to each of its documents
        rows = on_device(ops, packed.indices["document_rows"], probs)
        probs = ops.take_rows(probs, rows)
        chosen = ops.cast(ops.take_rows(ops.cast(chosen, probs), rows), chosen)  # it takes floats
    documents = on_device(ops, packed.indices["documents"], probs)
    cells = (documents.reshape([-1, 1]) * experts + chosen).reshape([-1])
    counts = ops.histogram(cells, (count + 1) * experts).reshape([count + 1, experts])
    is_real = ops.cast(ops.arange(count + 1, counts) < count, counts).reshape([-1, 1])
    batch.collected.loads[path] = ops.sum(counts * is_real, 0)
    counts = mesh.cp.all_reduce(counts)  # a document's other tokens may be on other ranks

    # With n tokens and k choices, f is counts / (n k), and P is a sum over tokens / n.
    lengths = np.array([*batch.lengths[:count], np.inf])[:, None]
    factors = ops.cast(counts, probs) * ops.tensor(experts / (chosen.shape[1] * lengths**2), probs)
    total = ops.sum(ops.sum(ops.take_rows(factors, documents) * probs, 1), 0).reshape([])
    ranks = mesh.tp.size
    if ranks > 1:  # each has the whole loss, and their gradients are summed
        total = total * (1 / ranks) + ops.detach(total) * (1 - 1 / ranks)
    batch.report(BALANCE_LOSS, total * (max(step.count, 1) / terms), weight)
