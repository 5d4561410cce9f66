"""The backward passes that a user's own loop starts, and where their gradients go."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from polyshard.core.backend import Tensor
from polyshard.core.errors import InputError
from polyshard.core.nn.module import Module, walk
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.parallel.reducer import Reducer, reduced_in_place
from polyshard.core.pipeline.placement import Block
from polyshard.core.pipeline.stage import Stage
from polyshard.core.pipeline.tape import BlockHooks


class UsersBackward(BlockHooks):
    """The hooks of some passes that end with every gradient reduced.

    A gradient is left whole with its parameter. At ZeRO-3 blocks share their tensors, so this
    replica's slice of it is added to the stage's `sliced_gradients` instead.
    """

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self._is_running = False
        self._autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._modes: list[tuple[Module, bool]] = []
        self._reducer: Reducer | None = None
        self._held: dict[str, list[Parameter]] = {}  # each block's trainable parameters, at ZeRO-3

    @contextmanager
    def running(self, micro_batches: int = 1) -> Iterator[None]:
        """Surround the backward passes of so many micro-batches."""
        stage, parameters = self.stage, self.stage.all_parameters()
        if stage.prefetcher:
            self._reducer = self._reducer_of_slices(micro_batches)
            parameters = [p for p in parameters if p.name not in stage.prefetcher.slices]
        self._is_running = True
        try:
            with reduced_in_place(parameters):
                yield
        finally:
            self._is_running = False
        if self._reducer is not None and stage.sliced_gradients is not None:
            for grad in self._reducer.finish():
                so_far = stage.sliced_gradients.get(grad.name)
                total = grad.tensor if so_far is None else so_far.tensor + grad.tensor
                stage.sliced_gradients[grad.name] = replace(grad, tensor=total)
        stage.after_backward()

    def remember_modes(self) -> None:
        """Note the autocast and each layer's mode, which the user may change before backward."""
        self._autocast = self.stage.ops.current_autocast()
        self._modes = [(x, x.training) for _, x in walk(self.stage.ops, self.stage, "")]

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        changed = [(layer, mode) for layer, mode in self._modes if layer.training != mode]
        for layer, mode in changed:
            layer.training = mode
        try:
            with self._autocast():
                yield
        finally:
            for layer, mode in changed:
                layer.training = not mode

    def on_boundary(self, block: Block, x: Tensor) -> None:
        def refuse_stray_gradient() -> None:
            if not self._is_running:
                raise InputError(
                    f"a loss was made from a tensor that a hook took at {block.path}, and under "
                    "this layout its gradient cannot reach the other blocks and ranks; call the "
                    "model with output_hidden_states=True, and use out.hidden_states"
                )

        self.stage.ops.before_gradient(x, refuse_stray_gradient)

    def after_first_half(self, block: Block) -> None:
        if self._reducer:
            self._reducer.hold(self._held[block.path])

    def after_backward(self, block: Block) -> None:
        if self._reducer:
            self._reducer.collect(self._held[block.path])

    def _reducer_of_slices(self, micro_batches: int) -> Reducer:
        stage = self.stage
        if stage.sliced_gradients is None:
            raise InputError(
                "at ZeRO-3 no rank has whole gradients for a native optimizer; make a "
                "polyshard.Trainer(model) first, and call its step() after backward"
            )
        self._held = {b.path: [p for p in stage.declared([b]) if p.trainable] for b in stage.blocks}
        blocks = (b for each in stage.placement.stages_of(stage.mesh.pp.rank) for b in each)
        uses = [p.name for block in blocks for p in self._held[block.path]]
        return Reducer([p for p in stage.declared() if p.trainable], Counter(uses * micro_batches))
