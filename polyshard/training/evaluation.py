"""`polyshard eval`: a stored model's loss over a data set, as every rank runs it."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from polyshard.console import Progress, log
from polyshard.core.errors import InputError, suggest
from polyshard.core.pipeline.tape import BlockHooks
from polyshard.data.columns import OtherKindOfRows
from polyshard.data.config import DataConfig
from polyshard.data.given_rows import as_files
from polyshard.data.reading import DataReader
from polyshard.data.samples import Dataset
from polyshard.launch import launcher
from polyshard.models import Spec
from polyshard.models.interface.model import Model
from polyshard.objectives import reference
from polyshard.objectives.dpo import DPO
from polyshard.objectives.next_token import NextToken
from polyshard.objectives.reference import Reference
from polyshard.storage.hub import Source, pin
from polyshard.tokenization import auto_tokenizer
from polyshard.tokenization.tokenizer import Tokenizer
from polyshard.training.config import ModelRequest, TrainConfig
from polyshard.training.config_file import as_toml
from polyshard.training.history import History
from polyshard.training.origin import Origin
from polyshard.training.run import check_model
from polyshard.training.validation import measure
from polyshard.weights.checkpoints.reading import Checkpoint, open_checkpoint
from polyshard.weights.loading import (
    check_has_row,
    load_store,
    open_store,
    tokenizer_for,
    with_chat_template,
    with_end_tokens,
)
from polyshard.weights.sources.store import Store, Weights

# The keys of [data] that decide how rows are read, and which `evaluate` therefore takes.
_READING = ["seq_len", "pack", "overlong", "columns"]
_READING += ["tokenizer", "chat_template", "split_special_tokens"]


def evaluate(source: Source, data: Any, **options: Any) -> dict[str, Any]:
    """Measure a stored model over `data`, as `polyshard eval` does, and return the metrics.

    `source` is whatever `load` takes. `data` is a path, a list of paths, or rows: a list of dicts,
    or a `datasets.Dataset`. The `options` are the command's flags, such as `seq_len=256` or `tp=2`.
    """
    known = {*_READING, *Request.model_fields} - {"model", "data"}
    if unknown := sorted(options.keys() - known):
        raise InputError(f"evaluate has no option {unknown[0]!r}; {suggest(unknown[0], known)}")
    options = as_toml(options | {"model": source})
    section = {key: options.pop(key) for key in _READING if key in options}
    with (
        tempfile.TemporaryDirectory(prefix="polyshard-") as folder,
        as_files(section | {"path": as_toml(data)}, Path(folder)) as section,
    ):
        return start(Request.parse(options | {"data": section}))


def start(request: Request) -> dict[str, Any]:
    """Evaluate in this process if it is a rank of the request's layout, or else on local ranks."""
    is_rank = launcher.is_rank(request.layout)
    evaluation = Evaluation.prepare(request)  # finds mistakes before any rank starts
    if is_rank:
        return evaluation.run()
    return launcher.run_on_ranks(_evaluate_on_rank, request, ranks=request.layout.size)


def _evaluate_on_rank(request: Request) -> dict[str, Any]:
    auto_tokenizer.imports_torch = False
    return Evaluation.prepare(request).run()


class Request(ModelRequest):
    """The options of `polyshard eval`."""

    data: DataConfig
    micro_batch_size: PositiveInt = 4
    objective: str | None = None  # by default the run's own, if the rows are of its kind


@dataclass(frozen=True)
class Evaluation:
    """A request, checked against its model and data. Needs no framework and no ranks."""

    request: Request
    train: TrainConfig  # which names the objective, and has its settings
    dataset: Dataset
    moved_reference: str | None  # where the model is that a DPO run without an adapter began from

    @classmethod
    def prepare(cls, request: Request) -> Evaluation:
        moved, own = None, open_checkpoint(request.model) if request.base else None
        if own and not own.adapter and _train_config(own, None).has_pairs:
            moved, request = request.base, request.model_copy(update={"base": None})
        store, data = check_model(request), request.data
        spec, tokenizer = store.spec(), tokenizer_for(store, data.tokenizer)
        if tokenizer and (data.tokenizer or not isinstance(store, Checkpoint)):
            spec = with_end_tokens(spec, tokenizer.end_token)  # as a run from this model would
        tokenizer = with_chat_template(tokenizer, data.chat_template)

        def read_for(objective: str | None) -> Evaluation:
            train = _train_config(store, objective)
            dataset = _read(data, spec, tokenizer, pairs=train.has_pairs)
            return cls(request, train, dataset, moved)

        try:
            evaluation = read_for(request.objective)
        except OtherKindOfRows as error:
            if request.objective:
                raise InputError(f"{error}; with eval, leave out --objective") from None
            try:
                is_dpo = _train_config(store, None).has_pairs
                evaluation = read_for(NextToken.name if is_dpo else DPO.name)
            except OtherKindOfRows:
                raise error from None
        if evaluation.train.has_pairs:
            evaluation._reference_of(store)
        return evaluation

    def run(self) -> dict[str, Any]:
        """Load the model and return its metrics over the data. Every rank calls this."""
        request, dataset = self.request, self.dataset
        mesh = request.join(request.layout)
        request.show_logs(mesh)
        if mesh.rank == 0:
            log(f"data: {dataset}")
        store = open_store(pin(request.model, request.revision), mesh.world, request.base)
        model = load_store(store, mesh, precision=request.precision)
        known = self._compute_reference(store, model) if self.train.has_pairs else None
        store.release()
        total = len(dataset)
        with ExitStack() as stack:
            bar = None if mesh.rank else stack.enter_context(Progress(total, quiet_at_first=True))

            def show(done: int) -> None:
                if bar:
                    bar.show(done, f"sample {done:,}/{total:,}")

            result = measure(
                model,
                dataset,
                request.micro_batch_size,
                objective=self.train.make_objective(),
                reference=known,
                on_progress=show,
            )
        return result | ({"pairs": total} if known else {})

    def _reference_of(self, store: Store) -> Origin | None:
        """The model that pairs are scored against. None stands for a run's random first weights."""
        if isinstance(store, Checkpoint) and _train_config(store, None).has_pairs:
            history = History(store.source.absolute().parent.parent, checkpoint=store)
            if store.base and reference.FILE not in store.manifest["files"]:
                return Origin.of(store.base, history)
            origin = Origin.recorded(history)
            places = [self.moved_reference] if self.moved_reference else []
            needs = f"to score pairs, {self.request.model} needs"
            return origin and origin.opened(needs, places, fix="--base")
        if not store.base:
            raise InputError(
                f"pairs are scored against a reference, and {self.request.model} is neither a DPO "
                "run nor an adapter; name the run that trained it, or if the rows have a prompt, "
                "measure the loss of the chosen answers with --column completion=chosen"
            )
        return Origin.of(store.base, History())

    def _compute_reference(self, store: Store, model: Model) -> Reference:
        """Give the model its reference's weights for one pass over the pairs, and then its own."""
        origin, world = self._reference_of(store), model.mesh.world
        seed = _config_of(store).get("seed", 0)
        if world.rank == 0:
            log(f"the reference is {origin.address.source if origin else 'the untrained model'}")
        if origin and origin.store:
            if isinstance(origin.store, Checkpoint):
                origin.store.verify(world, with_optimizer=False)
            Weights(origin.store, model.spec, adapter=store.adapter).fill(model.declared(), seed)
        else:
            for parameter in model.declared():
                parameter.initialise(seed)
        known = Reference(model, BlockHooks(), self.request.micro_batch_size, is_live=False)
        pairs = self.dataset.in_order(0, len(self.dataset))
        if origin and not origin.is_proven and isinstance(store, Checkpoint):
            known.restore(store)
            origin.check_reference(known)
        known.compute(pairs)
        Weights(store, model.spec).fill(model.declared())
        return known


def _read(data: DataConfig, spec: Spec, tokenizer: Tokenizer | None, *, pairs: bool) -> Dataset:
    """Read the data with room for all the tokenizer's tokens, so that an error can spell one."""
    size = max(spec.vocab_size, tokenizer.vocab_size if tokenizer else 0)
    roomy = spec.model_copy(update={"vocab_size": size})
    dataset = DataReader(data, roomy, tokenizer, pairs=pairs).read(data.path)
    if tokenizer:
        largest = max(tokens.largest_id for tokens in dataset.sources)
        check_has_row(spec, tokenizer, largest, ", ".join(data.path))
    return dataset


def _config_of(store: Store) -> Mapping[str, Any]:
    """Return the config of the run that wrote `store`, if a run did."""
    return store.training["config"] if isinstance(store, Checkpoint) and store.training else {}


def _train_config(store: Store, objective: str | None) -> TrainConfig:
    """Return the [train] settings for `objective`: the run's, unless another objective is named."""
    trained = _config_of(store).get("train", {})
    if objective not in (None, trained.get("objective", NextToken.name)):
        return TrainConfig.parse({"objective": objective})
    # These keys cannot stand beside the ones that were worked out from them, or need a plugin.
    unused = "epochs", "warmup_ratio", "optimizer"
    try:
        return TrainConfig.parse({key: x for key, x in trained.items() if key not in unused})
    except InputError as error:
        raise InputError(f"{error}; or evaluate with --objective {NextToken.name}") from None
