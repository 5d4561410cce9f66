"""Writing a checkpoint: every rank its own files, in the background, and then one rename."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from polyshard.console import warn_once
from polyshard.core.backend import DTYPES, Array
from polyshard.core.errors import InputError, RunError
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.parallel.sharding import Piece
from polyshard.models.interface.model import Model
from polyshard.storage import durable
from polyshard.storage.hub import Source, expand
from polyshard.storage.memo import sealed
from polyshard.tokenization.tokenizer import Tokenizer
from polyshard.weights.checkpoints import reading as checkpoint
from polyshard.weights.checkpoints.bases import Address, is_kept, keep
from polyshard.weights.checkpoints.reading import Checkpoint
from polyshard.weights.sources.store import GENERATION, Store, Weights

Blocks: TypeAlias = list[tuple[Piece, Array]]  # of one parameter
Snapshot: TypeAlias = Callable[[], Blocks]


def save(model: Model, folder: Source, tokenizer: Tokenizer | None = None) -> None:
    """Write the model's weights and spec, and `tokenizer`, to a new folder. Every rank calls it.

    Of a loaded model with an adapter, only what differs from its base is written.
    """
    path, world = expand(folder).resolve(), model.mesh.world

    def check() -> None:
        if not isinstance(tokenizer, Tokenizer | None):
            raise InputError(f"tokenizer is {tokenizer!r}; give one from polyshard.load_tokenizer")
        for extra in model.all_parameters()[len(model.declared()) :]:
            raise InputError(
                f"a checkpoint has no place for the {extra.name}; merge it into the model's own, "
                "or save the state_dict instead"
            )
        found = {p.name: p.sharding.pieces(p.name, 0) for p in model.declared()}
        for name, sharding in model.bound.items():
            built = {(piece.name, piece.shape) for piece in sharding.pieces(name, 0)}
            if built != {(piece.name, piece.shape) for piece in found.get(name, ())}:
                raise InputError(
                    f"{name} has been removed or reshaped, so the model's spec no longer describes "
                    "it; put the layer back, or save the state_dict instead"
                )
        durable.check_free(path)

    world.together(check)
    draft = path.with_name(f".{path.name}.polyshard-partial")  # no folder of the user's
    extras = extra_files(tokenizer, model.generation_config)
    base, held = _apart_from_base(model)
    if not base:
        extras |= model.original
    # A run prunes its checkpoints and may be deleted with the bases that it keeps.
    is_in_run = base and (isinstance(base, Checkpoint) or is_kept(base))
    saving = Saving(path, model, {"weight": held}, extras, draft=draft, base=base)
    saving.finish(keeping=base if is_in_run else None)


def _apart_from_base(model: Model) -> tuple[Store | None, list[Parameter]]:
    """A user's loop may have changed any weight, so those of the base are compared with its."""
    if not (model.adapter and model.base):
        return None, model.declared()
    changed, base, problem = [], None, ""
    try:
        base = checkpoint.open_base(model.base)
        size = max(model.spec.vocab_size, base.spec().vocab_size)  # PEFT may have cut the tables
        spec = model.spec.model_copy(update={"vocab_size": size})
        weights = Weights(base, spec, None, model.adapter)
        for p in model.declared():
            rounded = DTYPES["fp32" if p.sharding.in_fp32 else model.mesh.precision]
            if not weights.is_in_base(p.logical_names[0]) or not all(
                piece.shape == weights.pieces[piece.name].shape
                and np.array_equal(values, weights.read(piece).astype(rounded).astype(values.dtype))
                for piece, values in p.begin_blocks()()
            ):
                changed.append(p.name)
    except InputError as error:
        problem = str(error)
    names, problems = zip(*model.mesh.world.exchange([changed, problem]), strict=True)
    for problem in filter(None, problems):
        warn_once(f"the adapter's base does not open any more, so it is saved too ({problem})")
        return None, model.declared()
    anywhere = set().union(*names)
    return base, [p for p in model.declared() if p.name in anywhere]


def unrounded_blocks(parameter: Parameter, read: Callable[[Piece], Array]) -> Blocks:
    """This rank's share of a frozen weight as `read` gives it, if 16 bits have changed that."""
    precision, mine = parameter.mesh.precision, parameter.to_save()
    if precision == "fp32" or parameter.trainable or parameter.sharding.in_fp32 or not mine:
        return []
    blocks = [
        (piece, np.ascontiguousarray(np.broadcast_to(read(piece), piece.extent), np.float32))
        for piece in mine.pieces
    ]
    is_exact = all(
        np.array_equal(x.astype(DTYPES[precision]).astype(x.dtype), x) for _, x in blocks
    )
    return [] if is_exact else blocks


def extra_files(tokenizer: Tokenizer | None, generation: Mapping[str, Any]) -> dict[str, bytes]:
    """The files that go with a model's weights."""
    files = {GENERATION: json.dumps(generation, indent=2).encode()} if generation else {}
    return files | (tokenizer.files if tokenizer else {})


class Saving:
    """Takes snapshots at once and writes them meanwhile. All ranks make one, and `finish` it."""

    def __init__(
        self,
        path: Path,
        model: Model,
        tensors: Mapping[str, Sequence[Parameter]],
        extras: Mapping[str, bytes],
        training: Mapping[str, Any] | None = None,
        draft: Path | None = None,
        base: Store | None = None,  # has the weights that `tensors` leaves out
        unrounded: Mapping[str, Blocks] | None = None,  # to save in place of those weights' values
    ) -> None:
        self.path, self.draft = path, draft or path.with_name(f"{path.name}.partial")
        self.world = model.mesh.world
        self.extras = extras if self.world.rank == 0 else {}
        self.manifest = {
            "format": checkpoint.FORMAT,
            "version": checkpoint.VERSION,
            "model": {"type": model.spec.model_type, "fields": model.spec.model_dump()},
            "training": training,
        }
        self.manifest |= {"adapter": asdict(model.adapter)} if model.adapter else {}
        self.manifest |= {"base": asdict(Address.of(base, path))} if base else {}
        self.world.together(lambda: self._guarded(self._clear))

        def snapshot(p: Parameter) -> Snapshot:
            return unrounded[p.name].copy if unrounded and p.name in unrounded else p.begin_blocks()

        snapshots = {
            kind: [snapshot(mine) for p in parameters if (mine := p.to_save())]
            for kind, parameters in tensors.items()
        }
        pool = ThreadPoolExecutor(1)
        self.written = pool.submit(self._guarded, self._write, snapshots)
        pool.shutdown(wait=False)

    @property
    def is_writing(self) -> bool:
        return not self.written.done()

    def finish(self, keeping: Store | None = None) -> None:
        """Wait for every rank's files, and make the checkpoint visible, with `keeping` inside."""
        try:
            self.world.together(self.written.result)
            shards = self.world.exchange(self.written.result())
            self.world.together(lambda: self._guarded(self._publish, shards, keeping))
        finally:
            if self.world.rank == 0:
                shutil.rmtree(self.draft, ignore_errors=True)

    def _guarded(self, action: Any, *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"{self.path} could not be written {durable.remedy(error)} and run again; "
                "earlier checkpoints are unharmed"
            ) from None

    def _clear(self) -> None:
        if self.world.rank == 0:
            shutil.rmtree(self.draft, ignore_errors=True)

    def _write(self, snapshots: dict[str, list[Snapshot]]) -> dict[str, Any]:
        files: dict[str, dict[str, Array]] = {}
        index, kinds = [], dict[str, list[str]]()
        for kind, waiting in snapshots.items():
            while waiting:  # emptied, so that nothing is held twice, or once it is written
                for piece, values in (pair for pair in waiting.pop(0)() if pair[0].first):
                    if not np.isfinite(values).all():
                        raise RunError(
                            f"{piece.name} is not finite, so {self.path} was not written"
                        )
                    file = files.setdefault(checkpoint.file_name(kind, self.world.rank), {})
                    file[checkpoint.block_name(kind, piece.name, _corners(piece)[0])] = values
                    if kind not in kinds.setdefault(piece.name, []):
                        kinds[piece.name].append(kind)
                    if kind == "weight":
                        index.append((piece.name, piece.shape, *_corners(piece)))
        self.draft.mkdir(parents=True, exist_ok=True)
        for name, arrays in files.items():
            save_file(arrays, self.draft / name)
            durable.share(self.draft / name)
        for name, content in self.extras.items():
            (self.draft / name).write_bytes(content)
        for name in (names := [*files, *self.extras]):
            durable.sync(self.draft / name)
        written = {name: checkpoint.describe(self.draft / name) for name in names}
        return {"files": written, "blocks": index, "kinds": kinds}

    def _publish(self, shards: Sequence[Mapping[str, Any]], keeping: Store | None) -> None:
        if self.world.rank > 0:
            return
        if keeping:
            keep(keeping, self.draft, checkpoint.open_base)
        files = {name: entry for shard in shards for name, entry in shard["files"].items()}
        if not files.keys() <= {path.name for path in self.draft.iterdir()}:
            raise RunError(f"{self.path} is not the same folder on all hosts; use a shared one")
        tensors: dict[str, Any] = {}
        for number, shard in enumerate(shards):
            for name, shape, start, stop in shard["blocks"]:
                entry = tensors.setdefault(name, {"shape": shape, "blocks": []})
                entry["kinds"] = shard["kinds"][name]
                entry["blocks"].append([number, start, stop])
        manifest = self.manifest | {"files": files, "tensors": tensors}
        (self.draft / checkpoint.MANIFEST).write_text(sealed(manifest))
        durable.publish(self.draft, self.path)
        durable.sync(self.path.parent.parent)  # the folder between may be new too


def _corners(piece: Piece) -> tuple[list[int], list[int]]:
    return [part.start for part in piece.index], [part.stop for part in piece.index]
