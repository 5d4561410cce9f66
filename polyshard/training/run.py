"""A run config, checked against its model, data and layout. Needs no framework and no ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from polyshard.core.errors import InputError
from polyshard.core.nn.lora import Adapter
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.pipeline.placement import Frozen
from polyshard.core.registry import find_backend
from polyshard.core.shapes.backend import shape_mesh
from polyshard.data.reading import DataReader
from polyshard.data.samples import Dataset, Samples
from polyshard.models import Spec
from polyshard.models.adapters import Modules
from polyshard.models.build import build_empty
from polyshard.models.freezing import find_frozen
from polyshard.models.model import Model
from polyshard.training.capacity import check_memory
from polyshard.training.config import ModelRequest, ParallelConfig, RunConfig, flatten
from polyshard.training.load_balance import check_balancing
from polyshard.training.model_source import describe_adapter, describe_model, source_of
from polyshard.training.origin import fill, fingerprint, open_origin, own_checkpoint, still_opens
from polyshard.training.trainer import Trainer
from polyshard.weights.checkpoint import Checkpoint, checkpoints_in
from polyshard.weights.hub import ADAPTER_CONFIG, HubModel, expand, pin
from polyshard.weights.huggingface import holds_model
from polyshard.weights.saving import extra_files
from polyshard.weights.stored import open_store, with_end_tokens
from polyshard.weights.tensors import Store, Weights
from polyshard.weights.tokenizer import Tokenizer

TOKENS = "path (its tokens)"
_ORIGIN = "from (its weights)"
_PACKAGES = {"tensorboard": "tensorboardX", "wandb": "wandb", "mlflow": "mlflow"}  # by extra


@dataclass(frozen=True)
class Run:
    config: RunConfig  # with its number of steps worked out
    spec: Spec
    tokenizer: Tokenizer | None
    weights: Weights | None
    dataset: Dataset
    validation: Dataset | None
    extras: dict[str, bytes] = field(default_factory=dict)  # files for each checkpoint
    origin: str | None = None  # tells the model that it began from, wherever that lies, from others
    commit: str | None = None  # of that model, if it is on the hub
    adapter: Adapter | None = None
    # With an adapter, which tensors are its base's. They are left out of the run's checkpoints.
    adapted: Weights | None = None

    @classmethod
    def without_data(cls, config: RunConfig) -> Run:
        """For a caller that makes its own samples."""
        spec, tokenizer = describe_model(config)
        spec, adapter = describe_adapter(config, spec)
        return cls(config, spec, tokenizer, None, None, None, adapter=adapter)  # type: ignore[arg-type]

    @classmethod
    def prepare(cls, config: RunConfig) -> Run:
        """To be trained on this host."""
        find_backend(config.backend).check_trains()
        for extra in [*config.train.report_to, *["tensorboard"] * config.train.tensorboard]:
            if not find_spec(_PACKAGES[extra]):
                raise InputError(
                    f"reporting to {extra} needs more; run: pip install 'polyshard[{extra}]'"
                )
        return cls.read(config, must_fit=True)

    @classmethod
    def read(cls, config: RunConfig, must_fit: bool = False) -> Run:
        """Whether or not its backend is installed here."""
        _check_apart(config)
        own, named = own_checkpoint(config), config.model.get("from")
        vocab_size = own.fields()[1].get("vocab_size") if own else None
        # A run keeps to the commit that it began from, wherever its branch has moved since.
        commit = own.manifest["training"].get("commit") if own else None
        if own and named and not still_opens(named, commit or config.model.get("revision")):
            spec, tokenizer = describe_model(config, own.source, vocab_size)
            spec, adapter = describe_adapter(config, spec, own.source)
            weights, generation = None, own.generation_config
            adapted = Weights(own, spec) if own.adapter else None
            origin = own.manifest["training"]["identity"][f"model.{_ORIGIN}"]
        else:
            source = source_of(config, commit)
            commit = source.commit if isinstance(source, HubModel) else None
            spec, tokenizer = describe_model(config, source, vocab_size)
            spec, adapter = describe_adapter(config, spec, source)
            weights = Weights(open_store(source), spec, adapter=adapter) if source else None
            adapted = weights if adapter else None
            origin = fingerprint(weights) if weights else None
            generation = weights.store.generation_config if weights else {}
        frozen = find_frozen(spec, config.train.freeze, adapter)
        arranged(spec, shape_mesh(config.parallel.layout), config.parallel, frozen=frozen)
        if config.train.balance_loss or config.train.balance_bias_rate:
            check_balancing(build_empty(spec, shape_mesh()), config.train, frozen)
        if must_fit:
            check_memory(config, spec, frozen)
        reader = DataReader(
            config.data, spec, tokenizer, expand(config.out), config.train.has_pairs
        )
        data, validation = reader.for_training()
        if tokenizer and data.has_chats and "eos_token_id" not in config.model:
            spec = with_end_tokens(spec, tokenizer.turn_end)
        config = config.model_copy(update={"train": config.train.for_samples(len(data))})
        extras = extra_files(tokenizer, generation)
        model = origin, commit, adapter, adapted
        return cls(config, spec, tokenizer, weights, data, validation, extras, *model)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What must stay as it is when the run is resumed."""
        model = {"type": self.spec.model_type, **self.spec.model_dump()}
        model |= {_ORIGIN: self.origin} if self.origin else {}
        data = {TOKENS: self.dataset.digest[:16], **self.dataset.settings}
        train: dict[str, Any] = {"batch_size": self.config.train.batch_size}
        train |= {"freeze": sorted(self.config.train.freeze)} if self.config.train.freeze else {}
        chosen = self.config.train.model_dump(
            include={"objective", "optimizer"}, exclude_defaults=True
        )
        lora = Modules(self.spec).summary(self.adapter) if self.adapter else {}
        lora |= {"base (its weights)": self.base.digest} if self.base else {}
        sections = {"model": model, "lora": lora, "data": data, "train": train | chosen}
        return flatten(sections | {"seed": self.config.seed})

    @property
    def base(self) -> Store | None:
        return self.adapted.base if self.adapted else None

    def is_in_base(self, parameter: Parameter) -> bool:
        return bool(self.adapted and all(map(self.adapted.is_in_base, parameter.logical_names)))

    @cached_property
    def frozen(self) -> Frozen:
        return find_frozen(self.spec, self.config.train.freeze, self.adapter)

    def with_precision(self, mesh: Mesh, resumed: Checkpoint | None) -> Run:
        """This run with "auto" resolved: to the precision that it had, or else by the device."""
        config, ops = self.config, mesh.backend
        if config.train.precision != "auto":
            ops.check_precision(config.train.precision, "train.precision")
            return self
        if resumed and resumed.training:
            precision = resumed.training["config"]["train"]["precision"]
            if precision not in ops.precisions():
                raise InputError(
                    f"{config.out} has trained in {precision}, in which {ops.name} cannot compute "
                    f"on {ops.device}; add train.precision=fp32 to go on here"
                )
        else:
            precision = mesh.auto_precision()
        return replace(self, config=config.with_default_precision(precision))

    def trainer(
        self,
        mesh: Mesh,
        resumed: Checkpoint | None = None,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Trainer:
        """`on_progress` follows DPO's reference pass."""
        config, parallel = self.with_precision(mesh, resumed).config, self.config.parallel
        mesh = replace(mesh, layout=parallel.layout, precision=config.train.precision)
        model = arranged(self.spec, mesh, parallel, config.seed, self.frozen)
        trainer = Trainer(model, config.train, parallel.schedule)
        if not resumed:
            weights = open_origin(config, model, self.commit)
            fill(trainer.masters, weights, config.seed)
        if reference := trainer.reference:
            if resumed:
                reference.restore(resumed)
            elif weights and weights.store.adapter:
                reference.is_live = False
            missing = [pairs for each in self._pairs(resumed) if (pairs := reference.missing(each))]
            if missing and resumed:
                weights = open_origin(config, model, self.commit, self.origin)
                fill(trainer.masters, weights, config.seed)
            for pairs in missing:
                reference.compute(pairs, on_progress)
        if resumed:
            if isinstance(self.base, Checkpoint):
                self.base.verify(mesh.world, with_optimizer=False)
            if self.adapted:
                self.adapted.fill(filter(self.is_in_base, trainer.masters.weights))
            trainer.restore(resumed)
            trainer.masters.publish()
        return trainer

    def _pairs(self, resumed: Checkpoint | None) -> Iterator[Samples]:
        """Those that the rest of the run will train on and validate with."""
        train, done = self.config.train, resumed.manifest["training"]["step"] if resumed else 0
        draws = range(done * train.batch_size, train.steps * train.batch_size)
        if self.dataset:
            yield self.dataset.drawn(self.config.seed, draws)
        if self.validation:
            yield self.validation.in_order(0, len(self.validation))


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
    store = open_store(pin(request.model, request.revision))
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
