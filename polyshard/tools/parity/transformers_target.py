"""Recording the target `transformers`: the oracle's steps, from our model's first weights.

Importing this module imports PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.batch.sample import Sample
from polyshard.core.nn.norms import LayerNorm, RMSNorm
from polyshard.core.pipeline.placement import Written
from polyshard.lora.adapter import FACTORS, adapter_of
from polyshard.models.interface.model import Model
from polyshard.tools.parity.oracle.loading import load
from polyshard.tools.parity.oracle.training import SampleResult, train
from polyshard.tools.parity.oracle.watching import Watcher
from polyshard.tools.parity.trace import TraceWriter, label_of
from polyshard.training.trainer import Trainer
from polyshard.weights.checkpoints.saving import save
from polyshard.weights.export.folder import export


def record(
    trainer: Trainer,
    steps: Sequence[Sequence[Sample]],
    writer: TraceWriter,
    *,
    on_progress: Callable[[str], None],
) -> None:
    """Have the oracle take the steps that `trainer` would take, and write their trace."""
    ours = trainer.model
    factors = _take_factors(ours)
    frozen = {piece.name for p in ours.declared() if not p.trainable for piece in p.pieces}
    respelt = _respelt(ours)
    frozen |= {stored for stored, name in respelt.items() if name in frozen}
    base = _export(ours, writer.folder)
    theirs = load(base, adapter=adapter_of(ours), factors=factors, frozen=frozen)
    labels = _comparable_blocks(ours)
    watcher = Watcher(theirs, labels)
    moe_layers = [block.path for block in ours.blocks if block.experts]

    def record_sample(result: SampleResult) -> None:
        seen = {(what, labels[path]): rows for (what, path), rows in watcher.take().items()}
        for layer in moe_layers:
            chosen = [x.chosen.numpy() for x in result.routings if x.router.startswith(f"{layer}.")]
            if chosen:
                seen["choices", layer] = np.concatenate(chosen)
        arranged = trainer.objective.arrange(result.sample, ours.spec)
        for (what, label), rows in seen.items():
            writer.add_rows(what, label, arranged.place, _merge_shared_rows(what, arranged, rows))

    results = train(
        theirs,
        trainer.config,
        [list(samples) for samples in steps],
        learning_rate=trainer.config.learning_rate,
        on_sample=record_sample,
        on_progress=on_progress,
    )
    for number, result in enumerate(results, 1):
        for name, grad in result.grads.items():
            writer.add_block("gradient", respelt.get(name, name), [0] * grad.ndim, grad)
        writer.end_step(number, result.loss, result.grad_norm)


def _respelt(model: Model) -> dict[str, str]:
    """Map each name that files, and so perhaps transformers, have for a weight to our other one."""
    names = [name for parameter in model.declared() for name in parameter.logical_names]
    return {
        name.removesuffix(ours) + theirs: name
        for ours, theirs in (model.spec.spelling.copies | model.spec.in_files).items()
        for name in names
        if isinstance(theirs, str) and name.endswith(ours)
    }


def _take_factors(model: Model) -> dict[str, Array]:
    """Return the model's LoRA factors and zero them, so that merging them leaves the base as is."""
    factors: dict[str, Array] = {}
    for parameter in model.declared():
        if parameter.name.endswith(FACTORS):
            for piece, values in parameter.begin_blocks()():
                factors.setdefault(piece.name, np.zeros(piece.shape))[piece.index] = values
            parameter.fill(lambda piece: np.zeros(1))
    return factors


def _export(model: Model, folder: Path) -> Path:
    """Write the model as Hugging Face's files inside `folder`, and return their path."""
    save(model, folder / "start")
    export(folder / "start", folder / "exported")
    return folder / "exported"


def _comparable_blocks(model: Model) -> dict[str, str]:
    """Map the path of each layer and norm to the label of the first tensor that it writes.

    Only these blocks mean the same in transformers. The others add positions, or apply dropout.
    """
    return {
        block.path: label_of(Written(block, block.outputs[0]))
        for block in model.blocks
        if block.is_layer or isinstance(model.module_of(block), LayerNorm | RMSNorm)
    }


def _merge_shared_rows(what: str, sample: Sample, rows: Array) -> Array:
    """Turn the rows of whole documents into the rows that we compute for an arranged sample.

    We compute the tokens that two documents share once, so those rows get both gradients.
    """
    if not sample.shared:
        return rows
    repeated = slice(sample.lengths[0], sample.lengths[0] + sample.shared)
    kept = np.delete(rows, repeated, 0)
    if what == "input gradient":
        kept[: sample.shared] += rows[repeated]
    return kept
