"""The base class of built models: padded native tensors in, logits or a loss out."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch, Exposed
from polyshard.core.batch.sample import Sample
from polyshard.core.batch.step import Step
from polyshard.core.errors import InputError
from polyshard.core.joining import padded
from polyshard.core.nn.document_heads import PREDICTIONS
from polyshard.core.nn.module import walk
from polyshard.core.parallel import mappings
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline import calling
from polyshard.core.pipeline.executor import RESULT
from polyshard.core.pipeline.micro_batches import micro_batch
from polyshard.core.pipeline.placement import Placement, Written
from polyshard.core.pipeline.stage import Stage
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models.interface.call_numbers import next_call
from polyshard.models.interface.config import Config
from polyshard.models.interface.keywords import without_neutral
from polyshard.models.interface.output import Output, hidden_states
from polyshard.models.interface.padding import pad
from polyshard.models.interface.rank_checks import RankChecks
from polyshard.models.media import NO_MEDIA, Media
from polyshard.models.spec import Spec
from polyshard.models.traits import Traits, sees_ahead, traits_of

# Where each tensor that a call returns has its tokens, as [batch, length], by the tensor's name.
Places = Mapping[str, Array]


class Model(Stage):
    """One rank's share of a model. A replica's ranks give the same inputs, and get one output."""

    state_fields: Mapping[str, str] = {"hidden": "hidden_states"}  # in an `Output`, by tensor

    def __init__(self, mesh: Mesh, spec: Spec, placement: Placement, seed: int) -> None:
        super().__init__(mesh, placement)
        self.spec = spec
        self.seed = seed
        self.generation_config: Mapping[str, Any] = {}  # transformers' settings, kept for export
        self.generation_defaults: Mapping[str, Any] = {}  # those that `generate` starts from
        self.original: Mapping[str, Any] = {}  # on rank 0, what else an export carries over
        self.media: Media = NO_MEDIA  # what only the multimodal model that it came from can read
        self.base: Any = None  # the folder or hub model that it came from, without any adapter
        self.stored_in_four_bits: Mapping[str, str] = {}  # its source's formats, by weight
        self.calls = 0  # in training mode; the step in a dropout mask's address
        self.unseeded_calls = 0  # of generate and sample, which decide the next one's seed
        self.source_tokenizer: Any = None  # if its source has one; it is opened at first use
        self.frozen_by_trainer: set[str] = set()  # which a later trainer trains again
        self.checks = RankChecks()

    @property
    def traits(self) -> Traits:
        traits = traits_of(self.spec)
        # The probe may have failed to build a layer, and so to see its attention.
        if traits.against_cache and not traits.sees_ahead and sees_ahead(self):
            return replace(traits, sees_ahead=True, shifts_labels=False)
        return traits

    @property
    def config(self) -> Config:
        return Config(lambda: self.spec, self._take_token_ids)

    def _take_token_ids(self, spec: Spec) -> None:
        """Have each layer treat the token ids as it would if it had been built from `spec`."""
        ends = [block for block in spec.blocks() if not block.is_layer]
        twins = (
            walk(self.ops, block.build(replace(shape_mesh(), layer_numbers=None)), block.path)
            for block in ends
        )
        built = {path: layer for each in twins for path, layer in each}
        for _, layer in walk(self.ops, self, ""):
            twin = built.get(layer.bound_path)
            for name in ("padding_idx", "pad_token_id"):  # of an embedding, and of pooling
                if hasattr(twin, name):
                    setattr(layer, name, getattr(twin, name))
        self.spec = spec

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """Compute as the adapter's base does, in calls and in generation."""
        tuning: Any = self.placement.frozen.conversion
        if tuning is None:
            raise InputError("this model has no adapter to disable; give it one with add_lora")
        mine = [name for name in self.bound if tuning.owns(name) and not tuning.adds(name)]
        if whole := [name for names in self.mesh.pp.exchange(mine) for name in names]:
            raise InputError(
                f"the adapter trains {whole[0]} itself, so this model does not hold the base's; "
                "load the base as a second model"
            )
        with self.current.without_conversion():
            yield

    # From a call's arguments to a batch

    def read_call(self, *inputs: Any, **named: Any) -> tuple[Batch, Places]:
        """Check the arguments that this kind of model takes, and return their real tokens."""
        raise NotImplementedError

    def prepare(self, *inputs: Any, **named: Any) -> tuple[Batch, Array]:
        """Return a call's real tokens as a batch, and a mask of their places in its output."""
        batch, places = self._prepare(inputs, named)
        return batch, places[batch.wanted]

    def _prepare(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Batch, Places]:
        named = self._without_neutral(named)
        count = named.pop("num_items_in_batch", None)
        batch, places = self.read_call(*inputs, **named)
        if count is not None:  # the divisor of a loop that accumulates gradients
            count = count.item() if hasattr(count, "item") else count
            batch = replace(batch, step=replace(batch.step, count=count))
        return batch, places

    def _without_neutral(self, named: Mapping[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self.read_call).parameters.values()
        known = [p.name for p in parameters if p.kind != p.VAR_KEYWORD]
        return without_neutral(named, [*known, *self.token_inputs, "num_items_in_batch"])

    @property
    def token_inputs(self) -> dict[str, float]:
        return {
            name: x for block in self.placement.blocks for name, x in block.token_inputs.items()
        }

    def check_ranks(self, inputs: Sequence[Any], named: Mapping[str, Any], **more: Any) -> None:
        """Refuse, on all ranks, a user's call in which those of a replica differ."""
        named = self._without_neutral(named)
        more["num_items_in_batch"] = named.pop("num_items_in_batch", None)
        call = inspect.signature(self.read_call).bind(*inputs, **named)
        call.apply_defaults()
        extras = call.arguments.pop("token_inputs", {})
        self.checks.before_call(self, call.arguments | extras | more)

    def after_backward(self) -> None:
        self.checks.after_backward(self)

    def _batch(
        self, samples: Sequence[Sample], given: Mapping[str, Tensor], wanted: str = "output"
    ) -> Batch:
        """Return a batch of this replica's samples, numbered and counted with the others'.

        `given` has the real tokens' rows of tensors that need not be computed, by the name of the
        tensor or by the path of the block that would write it.
        """
        ops = self.ops
        group = self.mesh.batch_group
        first = group.rank * len(samples)
        count = sum(sample.label_count for sample in samples)
        if group.size > 1 and samples[0].targets is not None:
            counts = ops.numpy(group.all_gather(ops.tensor(np.array([len(samples), count]))))
            first = int(counts[: group.rank, 0].sum())
            count = int(counts[:, 1].sum())
        numbered = [
            replace(s, place=i, source=s.source and replace(s.source, place=i))
            for i, s in enumerate(samples, first)
        ]
        seed, number = next_call(self)
        step = Step(
            seed=seed, number=number, count=count, as_base_model=self.current.is_conversion_off
        )
        batch = micro_batch(self.mesh, numbered, numbered[0], step, wanted=wanted)
        return replace(batch, given={k: self._own_rows(k, x, batch) for k, x in given.items()})

    def _own_rows(self, name: str, x: Tensor, batch: Batch) -> Tensor:
        """Return this rank's part of a given tensor, whose gradient is then whole on every rank."""
        context, sequence = batch.packed.context, batch.packed.sequence
        if context.size == sequence.size == 1:
            return x
        blocks = [block for block in self.placement.blocks if block.path == name]
        if blocks:
            rows = Written(blocks[0], blocks[0].outputs[0]).shape(batch)[0]
        else:
            rows = self.memory_of(batch).tokens
        x = mappings.copy_to(self.mesh.cp, x)
        x = mappings.copy_to(self.mesh.tp, x) if sequence.size > 1 else x
        x = padded(self.ops, x, 0, rows * context.size)  # with the fillers' rows
        return batch.own(x[context.rank * rows : (context.rank + 1) * rows])

    def memory_of(self, batch: Batch) -> Batch:
        """Return the batch whose tokens are the rows that cross-attention attends to."""
        assert batch.source is not None
        return batch.source

    def _embedded(self, path: str, embeds: Tensor, real: Array) -> dict[str, Tensor]:
        """Return the real tokens' rows of `embeds`, as what the embedding at `path` writes."""
        ops, like = self.ops, self.some_weight()
        rows = ops.cast(embeds.reshape([-1, embeds.shape[-1]]), like)
        rows = ops.take_rows(rows, ops.tensor(np.flatnonzero(real), like))
        gain = self.spec.given_embedding_gain
        return {path: rows if gain == 1 else rows * gain}

    # From a batch to a call's result

    def forward(
        self,
        *inputs: Any,
        output_hidden_states: bool | None = False,
        logits_to_keep: int | None = 0,
        **named: Any,
    ) -> Output:
        """Run the model on the arguments that `read_call` takes."""
        batch, places = self.ops.eager(self._begin_call)(
            inputs, named, bool(output_hidden_states), logits_to_keep or 0
        )
        tensors = calling.call(self, batch)
        if batch.has_loss and not batch.exposes:
            return Output(loss=tensors[RESULT])
        output: Output = self.ops.eager(self._output)(tensors, batch, places, logits_to_keep)
        return output

    def _begin_call(
        self, inputs: Sequence[Any], named: Mapping[str, Any], with_states: bool, kept: int
    ) -> tuple[Batch, Places]:
        if not isinstance(kept, int) or kept < 0:
            raise InputError("logits_to_keep must be a number of last positions, or 0 for all")
        if self.mesh.world.size > 1:
            self.check_ranks(inputs, named, output_hidden_states=with_states)
        batch, places = self._prepare(inputs, self._for_states(named) if with_states else named)

        exposes = []
        if with_states:
            routed = [block for route in self.routes(batch) for block in route.blocks]
            exposes = [x for name in self.state_fields for x in hidden_states(routed, name)]
        if batch.has_loss and self.traits.per_document:
            exposes.append(Exposed(self.placement.blocks[-1].path, PREDICTIONS))
        return replace(batch, exposes=tuple(exposes)), places

    def _for_states(self, named: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the arguments with which `read_call` keeps every token's hidden state."""
        return named

    def _output(
        self, tensors: Mapping[Exposed, Tensor], batch: Batch, places: Places, kept: int | None
    ) -> Output:
        fields: dict[str, Any] = {}
        for name, field in self.state_fields.items():
            states = [tensors[each] for each in batch.exposes if each.name == name]
            if states:
                fields[field] = tuple(self.padded_rows(x, batch, places[name]) for x in states)

        result, real = tensors[RESULT], places[batch.wanted]
        if batch.has_loss:
            fields["loss"] = result
            for each, x in tensors.items():
                if each.name == PREDICTIONS:
                    fields["logits"] = self._document_rows(x, batch, real)
        elif batch.wanted != "output":
            fields["encoder_last_hidden_state"] = self.padded_rows(result, batch, real)
        elif self.traits.per_document or result.shape[0] * self.mesh.cp.size < real.sum():
            fields["logits"] = self._document_rows(result, batch, real)
        else:
            logits = self.padded_rows(result, batch, real, is_divided=False)
            fields["logits"] = logits[:, -min(kept, real.shape[1]) :] if kept else logits
        return Output(**fields)

    def padded_rows(self, x: Tensor, batch: Batch, real: Array, is_divided: bool = True) -> Tensor:
        """Return all ranks' rows as [batch, length, ...], with zeros at padding.

        `is_divided` says whether sequence parallelism divides them, as it does before the head.
        """
        if is_divided and batch.packed.sequence.size > 1:
            x = mappings.gather_tokens(self.mesh.tp, x)
        x = mappings.gather_tokens(self.mesh.cp, x)
        count = int(real.sum())
        return pad(self.ops, x[:count] if x.shape[0] > count else x, real)  # without any fillers

    def _document_rows(self, x: Tensor, batch: Batch, real: Array) -> Tensor:
        """Return a row for each document, and one of zeros for each row of nothing but padding."""
        count = batch.packed.document_count
        if x.shape[0] not in (count, len(batch.lengths)):
            raise InputError(
                f"{self.placement.blocks[-1].path} gave {x.shape[0]} rows for {batch.tokens} "
                f"tokens in {count} sequence(s); give a row for each token or for each sequence"
            )
        x = mappings.same_on_all(self.mesh.cp, x[:count] if x.shape[0] > count else x)
        has_tokens, documents = real.any(1), np.ones(len(real), np.int64)
        documents[has_tokens] = [len(s.lengths) for s in batch.samples if not s.is_filler]
        return pad(self.ops, x, has_tokens.repeat(documents))
