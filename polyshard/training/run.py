"""A run config, checked against its model, data and layout. Needs no framework and no ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.parallel.sharding import Piece
from polyshard.core.pipeline.placement import Frozen
from polyshard.core.registry import find_backend
from polyshard.core.shapes.backend import shape_mesh
from polyshard.data.samples import Dataset, Samples
from polyshard.lora.factors import Adapter
from polyshard.lora.targets import LoraConfig, Modules
from polyshard.models import Spec
from polyshard.models.build import build_empty
from polyshard.models.freezing import find_frozen
from polyshard.models.interface.model import Model
from polyshard.storage import memo
from polyshard.storage.hub import ADAPTER_CONFIG, expand, pin
from polyshard.tokenization.tokenizer import Tokenizer
from polyshard.training.capacity import check_memory
from polyshard.training.config import ModelRequest, ParallelConfig, RunConfig, flatten
from polyshard.training.history import History
from polyshard.training.learnable.head import check_head
from polyshard.training.learnable.stopping import check_stops
from polyshard.training.load_balance import check_balancing
from polyshard.training.model_source import (
    describe_without_data,
    fit_vocabulary,
    read_data,
    with_turn_end,
)
from polyshard.training.origin import Origin
from polyshard.training.trainer import Trainer
from polyshard.training.validation import Best
from polyshard.weights.checkpoints.reading import Checkpoint, checkpoints_in
from polyshard.weights.checkpoints.saving import extra_files
from polyshard.weights.huggingface.store import holds_model
from polyshard.weights.loading import open_store
from polyshard.weights.sources.store import Store, Weights

TOKENS = "path (its tokens)"
_PACKAGES = {"tensorboard": "tensorboardX", "wandb": "wandb", "mlflow": "mlflow"}  # by extra


@dataclass(frozen=True)
class Run:
    config: RunConfig  # with its job's defaults, and its number of steps worked out
    spec: Spec
    tokenizer: Tokenizer | None
    origin: Origin | None  # None for a model that starts from random weights
    dataset: Dataset
    validation: Dataset | None
    extras: dict[str, bytes] = field(default_factory=dict)  # files for each checkpoint
    adapter: Adapter | None = None
    history: History = field(default_factory=History)  # as it was before this command

    @classmethod
    def without_data(cls, config: RunConfig) -> Run:
        """A new run for a caller that makes its own samples."""
        origin = Origin.resolve(config, History())
        spec, tokenizer, adapter = describe_without_data(config, origin.store if origin else None)
        return cls(config, spec, tokenizer, origin, None, None, adapter=adapter)  # type: ignore[arg-type]

    @classmethod
    def prepare(cls, config: RunConfig, history: History | None = None) -> Run:
        """The run as `read` gives it, if this host can train it."""
        find_backend(config.backend).check_trains()
        extras = [*config.train.report_to, *(["tensorboard"] if config.train.tensorboard else [])]
        if missing := [extra for extra in extras if not find_spec(_PACKAGES[extra])]:
            raise InputError(
                f"reporting to {missing[0]} needs more; run: pip install 'polyshard[{missing[0]}]'"
            )
        return cls.read(config, history, must_fit=True)

    @classmethod
    def read(cls, config: RunConfig, history: History | None = None, must_fit: bool = False) -> Run:
        """The run that goes on from `history`, or a new one. Its backend need not be installed."""
        _check_apart(config)
        history = history or History()
        origin = Origin.resolve(config, history)
        store, (spec, tokenizer, adapter) = _describe(config, origin, history)
        config = _completed(config, store, adapter)
        frozen = find_frozen(spec, config.train.freeze, adapter)
        arranged(spec, shape_mesh(config.parallel.layout), config.parallel, frozen=frozen)
        if config.train.balance_loss or config.train.balance_bias_rate:
            check_balancing(build_empty(spec, shape_mesh()), config.train, frozen)
        if must_fit:
            check_memory(config, spec, frozen)
        if store:
            Weights(store, spec, adapter=adapter)  # which checks the shapes, before data is read
        data, validation = read_data(config, spec, tokenizer)
        spec = with_turn_end(config, spec, tokenizer, data)
        if not history.checkpoint:  # a run that has one keeps its size, and may always go on
            spec = fit_vocabulary(config, store, spec, data, validation)
            check_stops(spec, tokenizer, data)
            if store and frozen.parameters:
                weights = Weights(store, spec, adapter=adapter)
                check_head(weights, frozen, config.train.freeze, tokenizer, data)
        config = config.model_copy(update={"train": config.train.for_samples(len(data))})
        extras = extra_files(tokenizer, store.generation_config if store else {})
        return cls(config, spec, tokenizer, origin, data, validation, extras, adapter, history)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What must stay as it is when the run is resumed, apart from its origin."""
        model = {"type": self.spec.model_type, **self.spec.model_dump()}
        data = {TOKENS: self.dataset.digest[:16], **self.dataset.settings}
        train: dict[str, Any] = {"batch_size": self.config.train.batch_size}
        train |= {"freeze": sorted(self.config.train.freeze)} if self.config.train.freeze else {}
        chosen = self.config.train.model_dump(
            include={"objective", "optimizer"}, exclude_defaults=True
        )
        lora = Modules(self.spec).summary(self.adapter) if self.adapter else {}
        sections = {"model": model, "lora": lora, "data": data, "train": train | chosen}
        return flatten(sections | {"seed": self.config.seed})

    @property
    def settings(self) -> dict[str, Any]:
        """The config as it is recorded. [lora] has no default that a stored adapter overrules."""
        lora = self.config.lora and self.config.lora.model_dump(exclude_unset=True)
        return self.config.model_dump() | {"lora": lora}

    def record(self, done: int) -> dict[str, Any]:
        """What run.json and every checkpoint say of a run that goes on after step `done`."""
        return {
            "identity": self.identity,
            "origin": asdict(self.origin.address) if self.origin else None,
            "history": self.history.extended(done, self.settings),
        }

    @property
    def commit(self) -> str | None:
        return self.origin.address.commit if self.origin else None

    @cached_property
    def yardstick(self) -> str | None:
        """A digest of what a validation loss depends on, other than the weights."""
        if not self.validation:
            return None
        data = {"tokens": self.validation.digest, **self.validation.settings}
        return memo.digest(data | {"beta": self.config.train.dpo_beta})[:16]

    def is_out_of_patience(self, best: Best | None) -> bool:
        is_comparable = best and best.yardstick == self.yardstick
        return bool(best and is_comparable and 0 < self.config.train.patience <= best.stale)

    @property
    def last_step(self) -> int:
        """The step after which this command stops, unless something stops it earlier."""
        return min(self.config.train.steps, self.config.train.stop_after or self.config.train.steps)

    @property
    def origin_store(self) -> Store | None:
        return self.origin.store if self.origin else None

    @cached_property
    def weights(self) -> Weights | None:
        """The origin's tensors. A resumed adapter whose origin is not open has its checkpoint's."""
        store = self.origin_store
        if self.origin and self.adapter and not store:
            store = self.history.checkpoint
        return Weights(store, self.spec, adapter=self.adapter) if store else None

    @property
    def base(self) -> Store | None:
        """The model under the run's adapter, whose tensors the checkpoints leave out."""
        return self.weights.base if self.weights and self.adapter else None

    def is_in_base(self, parameter: Parameter) -> bool:
        weights = self.weights if self.base else None
        return bool(weights and all(map(weights.is_in_base, parameter.logical_names)))

    def release(self) -> None:
        """Let other runs prune the checkpoints that this one has read."""
        for store in (self.origin_store, self.base):
            if store:
                store.release()

    @cached_property
    def frozen(self) -> Frozen:
        return find_frozen(self.spec, self.config.train.freeze, self.adapter)

    def on(self, mesh: Mesh) -> Run:
        """This run with the precision and the origin that all ranks agree on. All call this."""
        config, ops, precision = self.config, mesh.backend, self.config.train.precision
        if precision == "auto":
            config = config.with_default_precision(mesh.auto_precision())
        elif "train.precision" in self.history.inherited and precision not in ops.precisions():
            raise InputError(
                f"{config.out} has trained in {precision}, in which {ops.name} cannot compute "
                f"on {ops.device}; add train.precision=fp32 to go on here"
            )
        else:
            ops.check_precision(precision, "train.precision")
        return replace(self, config=config, origin=self.origin and self.origin.agreed(mesh.world))

    def first_values(
        self, parameter: Parameter, resumed: Checkpoint | None = None
    ) -> Callable[[Piece], Array]:
        """A reader of the values with which this command starts a weight, before any rounding."""
        if resumed and not self.is_in_base(parameter):
            return lambda piece: resumed.read(piece.name, piece.index)
        if self.weights:
            return self.weights.reader(parameter, self.config.seed)
        return parameter.initial_values(self.config.seed)

    def trainer(
        self,
        mesh: Mesh,
        resumed: Checkpoint | None = None,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Trainer:
        """Every rank calls this. `on_progress` follows DPO's reference pass."""
        run, parallel = self.on(mesh), self.config.parallel
        mesh = replace(mesh, layout=parallel.layout, precision=run.config.train.precision)
        model = arranged(run.spec, mesh, parallel, run.config.seed, run.frozen)
        trainer = Trainer(model, run.config.train, parallel.schedule)
        if not resumed:
            run._start_from_origin(trainer)
        if trainer.reference:
            run._complete_reference(trainer, resumed, on_progress)
        if resumed:
            if isinstance(run.base, Checkpoint):
                run.base.verify(mesh.world, with_optimizer=False)
            if run.weights:
                run.weights.fill(filter(run.is_in_base, trainer.masters.weights))
            trainer.restore(resumed)
        return trainer

    def _start_from_origin(self, trainer: Trainer) -> None:
        for store in (self.origin_store, self.base):
            if isinstance(store, Checkpoint):
                store.verify(trainer.model.mesh.world, with_optimizer=False)
        for parameter in trainer.masters.weights:
            parameter.fill(self.first_values(parameter))
        trainer.masters.publish()

    def _complete_reference(
        self, trainer: Trainer, resumed: Checkpoint | None, on_progress: Callable[[int, int], None]
    ) -> None:
        """Compute DPO's reference for the pairs that the rest of the run will meet."""
        reference, origin = trainer.reference, self.origin
        assert reference is not None
        if resumed:
            reference.restore(resumed)
        elif self.origin_store and self.origin_store.adapter:
            reference.is_live = False
        missing = [pairs for each in self._pairs(resumed) if (pairs := reference.missing(each))]
        is_in_doubt = origin and not origin.is_proven and not reference.is_live
        if resumed and (missing or is_in_doubt):
            origin = origin and origin.opened("for the reference of new pairs, this DPO run needs")
            replace(self, origin=origin)._start_from_origin(trainer)
            if origin:
                origin.check_reference(reference)
        for pairs in missing:
            reference.compute(pairs, on_progress)

    def _pairs(self, resumed: Checkpoint | None) -> Iterator[Samples]:
        """The pairs that the rest of the run will train on and validate with."""
        train, done = self.config.train, resumed.manifest["training"]["step"] if resumed else 0
        draws = range(done * train.batch_size, train.steps * train.batch_size)
        if self.dataset:
            yield self.dataset.drawn(self.config.seed, draws)
        if self.validation:
            yield self.validation.in_order(0, len(self.validation))


def _describe(
    config: RunConfig, origin: Origin | None, history: History
) -> tuple[Store | None, tuple[Spec, Tokenizer | None, Adapter | None]]:
    """The store that describes the model, and that description.

    A resumed run takes from its own checkpoint whatever the command does not name again.
    """
    store, own = origin.store if origin else None, history.checkpoint
    if not own:
        return store, describe_without_data(config, store)
    if origin and (not store or "model.from" in history.inherited):
        store = own
    keys = [key for key in ("tokenizer", "chat_template") if f"data.{key}" in history.inherited]
    data = config.data.model_copy(update=dict.fromkeys(keys, str(own.source)))
    vocab_size = own.fields()[1].get("vocab_size")
    return store, describe_without_data(config.model_copy(update={"data": data}), store, vocab_size)


def _completed(config: RunConfig, store: Store | None, adapter: Adapter | None) -> RunConfig:
    """The config with the defaults of its job, and with [lora] stating only what is true."""
    if config.train.has_pairs:
        job = "DPO with LoRA" if adapter else "DPO"
    else:
        job = "LoRA" if adapter else "full fine-tuning" if store else "pretraining"
    lora = None
    if adapter:
        is_stored = bool(store and store.adapter)
        given = config.lora.model_dump(exclude_unset=is_stored) if config.lora else {}
        lora = LoraConfig.parse(given | {"dropout": adapter.dropout}, "lora")
    return config.model_copy(update={"train": config.train.for_job(job), "lora": lora})


def _check_apart(config: RunConfig) -> None:
    """Whoever opens a folder with both a model and a run cannot know which of them is meant."""
    out, source = expand(config.out), config.model.get("from")
    if holds_model(out) and (paths := checkpoints_in(out / "checkpoints")):
        raise InputError(
            f"{out} holds both a model, in config.json and its safetensors, and a run, in "
            f"{paths[0]}; to resume, move checkpoints, metrics.jsonl and run.json to a new folder, "
            "and give that as out"
        )
    is_source = source and isinstance(source, str) and expand(source).resolve() == out.resolve()
    if holds_model(out) or (out / ADAPTER_CONFIG).exists() or is_source:
        raise InputError(
            f"out is {out}, which holds a model or is model.from; give the run a folder of its "
            f"own, as with out={out.resolve()}-tuned"
        )


def check_model(request: ModelRequest) -> Store:
    """That it can be loaded under the request's layout."""
    find_backend(request.backend).check_installed()
    store = open_store(pin(request.model, request.revision), base=request.base)
    _check_ep(store.spec(), request.ep)
    build_empty(store.spec(), shape_mesh(request.layout))
    Weights(store, store.spec())
    return store


def _check_ep(spec: Spec, ep: int) -> None:
    if ep > 1 and not any(block.experts for block in spec.blocks()):
        raise InputError(f"ep is {ep}, and this {spec.model_type} has no experts; leave ep out")


def arranged(
    spec: Spec, mesh: Mesh, parallel: ParallelConfig, seed: int = 0, frozen: Frozen | None = None
) -> Model:
    _check_ep(spec, parallel.ep)
    return build_empty(
        spec, mesh, seed, layers=parallel.layers, chunks=parallel.stages_a_rank, frozen=frozen
    )
