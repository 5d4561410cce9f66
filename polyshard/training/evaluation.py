"""`polyshard eval`: a stored model's loss over a data set, as every rank runs it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from polyshard.console import Progress, log
from polyshard.core.errors import InputError, suggest
from polyshard.data.columns import OtherKindOfRows
from polyshard.data.config import DataConfig
from polyshard.data.given_rows import as_files
from polyshard.data.reading import DataReader
from polyshard.data.row_kinds import Rows
from polyshard.data.samples import Dataset
from polyshard.launch import launcher
from polyshard.models import Spec
from polyshard.models.interface.model import Model
from polyshard.models.media import Media
from polyshard.objectives.built_in import OBJECTIVES, default_objective, objective_for
from polyshard.objectives.head_check import check_head
from polyshard.objectives.objective import Objective, columns_of, prepare
from polyshard.objectives.preparation import Beginning, Inputs, Preparation
from polyshard.storage.hub import Source, pin
from polyshard.tokenization import auto_tokenizer
from polyshard.tokenization.tokenizer import Tokenizer
from polyshard.training.choices import OBJECTIVE, as_typed, choose, identity_of, is_users_code
from polyshard.training.config import ModelRequest, TrainConfig
from polyshard.training.config_file import as_toml
from polyshard.training.history import History
from polyshard.training.origin import Origin
from polyshard.training.other_models import OtherModels
from polyshard.training.run import check_ep, check_model
from polyshard.training.validation import measure
from polyshard.users_code import as_recorded, named, refuse_recorded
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
_FUNCTIONS = {"rewards": "--reward", "tools": "--tool"}  # keys of [train], with their flags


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
    objective: str | type | None = None  # by default the run's own, if the rows are of its kind
    rewards: Any = None  # as in [train], like `tools`
    tools: Any = None

    @property
    def functions(self) -> dict[str, Any]:
        """The rewards and tools that were given, by key. A stored run's are never imported."""
        return {key: x for key in _FUNCTIONS if (x := getattr(self, key)) is not None}


@dataclass(frozen=True)
class Evaluation:
    """A request, checked against its model and data. It needs no framework and no ranks."""

    request: Request
    objective: Objective
    dataset: Dataset
    tokenizer: Tokenizer | None
    end_tokens: list[int]  # at which an answer that the model writes stops
    others: OtherModels
    moved_origin: str | None  # the new place of the model that a run without an adapter began from

    @classmethod
    def prepare(cls, request: Request) -> Evaluation:
        moved = None
        own = open_checkpoint(request.model) if request.base else None
        if own and not own.adapter and _trained_with(own, request).needs_starting_model:
            moved, request = request.base, request.model_copy(update={"base": None})
        store, data = check_model(request), request.data
        spec, tokenizer = store.spec(), tokenizer_for(store, data.tokenizer)
        if tokenizer and (data.tokenizer or not isinstance(store, Checkpoint)):
            spec = with_end_tokens(spec, tokenizer.end_token)  # as a run from this model would
        tokenizer = with_chat_template(tokenizer, data.chat_template)

        objective, dataset = _measured(
            store, request, partial(_read, data, spec, tokenizer, store.media)
        )
        if objective.needs_starting_model and not objective.for_validation().needs_starting_model:
            objective = objective.for_validation()
        if tokenizer and dataset.has_chats and not _training_state(store).get("has_chats"):
            spec = with_end_tokens(spec, tokenizer.turn_end)
        others, layout = _other_models(objective, store, request), request.layout
        check_ep(layout.ep, spec, others)
        others.check_loadable(layout)
        objective.for_validation().check_inputs(
            Inputs(
                spec=spec,
                tokenizer=tokenizer,
                layout=layout,
                is_training=False,
                datasets=[dataset],
                models=others.stores,
            )
        )
        evaluation = cls(request, objective, dataset, tokenizer, spec.end_tokens, others, moved)
        if objective.needs_starting_model:
            evaluation._starting_model(store)  # which must be there
        return evaluation

    def run(self) -> dict[str, Any]:
        """Measure the model, as one of the request's ranks."""
        request, dataset = self.request, self.dataset
        mesh = request.join(request.layout)
        request.show_logs(mesh)
        store = open_store(pin(request.model, request.revision), mesh.world, request.base)
        if mesh.rank == 0:
            log(f"data: {dataset}")
            name = _config_of(store).get("train", {}).get("objective")
            if is_users_code(name) and not request.objective:
                log(
                    f"the loss is that of {self.objective.name!r}, since a stored run cannot have "
                    f"code imported; for the run's own, add --objective {as_typed(name)}"
                )
            had_rewards = "rewards" in _config_of(store).get("train", {})
            if had_rewards and not (request.objective or _takes_rewards(type(self.objective))):
                log("the loss is that of the rows' answers; to measure rewards, add --reward")
        seed = _config_of(store).get("seed", 0)  # so that it samples as the run's validations did
        model = load_store(store, mesh, seed=seed, precision=request.precision)
        model.spec = with_end_tokens(model.spec, *self.end_tokens)
        preparation = prepare(self.objective, model, request.micro_batch_size)
        others = self.others.agreed(mesh.world)
        self._begin(preparation, store, others)
        store.release()
        others.release()
        total = len(dataset)
        with ExitStack() as stack:
            bar = None if mesh.rank else stack.enter_context(Progress(total, quiet_at_first=True))

            def show(done: int) -> None:
                if bar:
                    bar.show(done, f"sample {done:,}/{total:,}")

            metrics, count = measure(self.objective, preparation, dataset, show)
        count_name = self.objective.count_name
        return metrics | {count_name: count} if count_name else metrics

    def _starting_model(self, store: Store) -> Origin | None:
        """Return the model to score against, or None for a run's random first weights."""
        trained_with = _trained_with(store, self.request)
        if isinstance(store, Checkpoint) and trained_with.needs_starting_model:
            history = History(store.source.absolute().parent.parent, checkpoint=store)
            if store.base and store.file_paths.keys().isdisjoint(trained_with.files):
                return Origin.of(store.base, history)  # nothing was kept, since the base served
            origin = Origin.recorded(history)
            if origin is None:
                return None
            places = [self.moved_origin] if self.moved_origin else []
            needs = f"to score {self.objective.rows.value}, {self.request.model} needs"
            return origin.opened(needs, places, fix="--base")
        if not store.base:
            raise InputError(
                f"{self.objective.rows.value} are scored against a reference, and "
                f"{self.request.model} is neither a run that has one nor an adapter; name the run "
                "that trained it, or if the rows have a prompt, measure the loss of the chosen "
                "answers with --column completion=chosen"
            )
        return Origin.of(store.base, History())

    def _begin(self, preparation: Preparation, store: Store, others: OtherModels) -> None:
        """Prepare the objective, which may borrow the model to run its starting weights."""
        model = preparation.runner.model
        upcoming = [self.dataset.in_order(0, len(self.dataset))]
        beginning = Beginning(
            upcoming=upcoming, is_adapter_new=False, tokenizer=self.tokenizer, models=others.stores
        )
        if not self.objective.needs_starting_model:
            preparation.begin(beginning)
            return
        origin = self._starting_model(store)
        if model.mesh.rank == 0:
            log(f"the reference is {origin.address.source if origin else 'the untrained model'}")
        _load_origin(model, origin, store)
        if origin and not origin.is_proven and isinstance(store, Checkpoint):
            beginning = replace(
                beginning,
                stored=store.file_paths,
                is_start_in_doubt=True,
                load_starting_model=partial(origin.check_against, preparation, self.objective.rows),
            )
        preparation.begin(beginning)
        Weights(store, model.spec).fill(model.declared())


def _load_origin(model: Model, origin: Origin | None, store: Store) -> None:
    """Give `model` the weights that the run which wrote `store` began from."""
    seed = model.seed
    if origin and origin.store:
        if isinstance(origin.store, Checkpoint):
            origin.store.verify(model.mesh.world, with_optimizer=False)
        Weights(origin.store, model.spec, adapter=store.adapter).fill(model.declared(), seed)
    else:
        for parameter in model.declared():
            parameter.initialise(seed)


def _other_models(objective: Objective, store: Store, request: Request) -> OtherModels:
    """Open the objective's other models. Those of a run are the ones that it trained with."""
    record = OtherModels()
    if isinstance(store, Checkpoint):
        record = OtherModels.recorded(_training_state(store), store.source)
    if request.functions:  # the given rewards may name other models than the run's
        kept = {x: at for x, at in record.addresses.items() if x in objective.other_models}
        record = replace(record, addresses=kept)
    otherwise = f"evaluate with --objective {default_objective(store.spec())}"
    return record.resolve(objective.other_models, (), request.model, otherwise)


def _measured(
    store: Store, request: Request, read: Callable[[Objective], Dataset]
) -> tuple[Objective, Dataset]:
    """Return the objective to measure and its data. Unless it is asked for, the rows decide."""
    objective = _objective(store, request.objective, request.functions)
    is_asked_for = request.objective or request.functions
    if not is_asked_for and _takes_rewards(type(objective)):
        with suppress(InputError):  # rows without answers fall through, to ask for --reward
            plain = _objective(store, objective_for(Rows.EXAMPLES))
            return plain, read(plain)
    refuse_recorded(vars(objective))
    try:
        return objective, read(objective)
    except OtherKindOfRows as error:
        if request.objective:
            raise InputError(error.with_fix("with eval, leave out --objective")) from None
        if is_asked_for:
            raise
        objective = _objective(store, objective_for(objective.rows.other))
        try:
            return objective, read(objective)
        except OtherKindOfRows:
            raise error from None


def _takes_rewards(kind: type[Objective]) -> bool:
    return "rewards" in TrainConfig.settings_declared_by(kind).defaults


def _read(
    data: DataConfig, spec: Spec, tokenizer: Tokenizer | None, media: Media, objective: Objective
) -> Dataset:
    """Read the data with room for all the tokenizer's tokens, so that an error can spell one."""
    check_head(objective, spec)
    size = max(spec.vocab_size, tokenizer.vocab_size if tokenizer else 0)
    roomy = spec.model_copy(update={"vocab_size": size})
    reader = DataReader(
        data, roomy, tokenizer, rows=objective.rows, wanted=columns_of(objective), media=media
    )
    dataset = reader.read(data.path)
    if tokenizer:
        largest = max(tokens.largest_id for tokens in dataset.sources)
        check_has_row(spec, tokenizer, largest, ", ".join(data.path))
    return dataset


def _training_state(store: Store) -> Mapping[str, Any]:
    return (store.training or {}) if isinstance(store, Checkpoint) else {}


def _config_of(store: Store) -> Mapping[str, Any]:
    """Return the config of the run that wrote `store`, or an empty one if no run did."""
    config: Mapping[str, Any] = _training_state(store).get("config", {})
    return config


def _objective(store: Store, given: Any, functions: Mapping[str, Any] = {}) -> Objective:
    """Return the `given` objective, or else the run's. The run's own has the run's settings.

    Code that only the store names is never imported: the built-in objective that it extends stands
    in for it. `functions` are the request's, which call for an objective that takes them.
    """
    trained = _config_of(store).get("train", {})
    usual = default_objective(store.spec())
    own = trained.get("objective", usual)
    stand_in = _training_state(store).get("stand_in")
    if stand_in not in OBJECTIVE.built_in:
        stand_in = None
    if given is None:
        given = (stand_in or usual) if is_users_code(own) else own
        if functions and not _takes_rewards(choose(OBJECTIVE, given).kind):
            given = next(name for name, kind in OBJECTIVES.items() if _takes_rewards(kind))
            return _with_defaults(given, functions)
    elif identity_of(OBJECTIVE, given) not in (identity_of(OBJECTIVE, own), stand_in):
        return _with_defaults(given, functions)
    try:
        choice = choose(OBJECTIVE, given)
        declared = TrainConfig.settings_declared_by(choice.kind).defaults
        # Some keys cannot stand beside those that were worked out from them, or need the optimizer.
        keys = {*TrainConfig.model_fields, *declared} - {"epochs", "warmup_ratio", "optimizer"}
        settings = {key: value for key, value in trained.items() if key in keys}
        if "rewards" in functions and _members(functions) != _members(settings):
            settings.pop("reward_weights", None)  # they belong to the run's own rewards
        left = {key: value for key, value in settings.items() if key not in functions}
        settings = as_recorded(left, _refusal) | dict(functions)
        return TrainConfig.parse(settings | {"objective": choice}).make_objective()
    except InputError as error:
        raise InputError(f"{error}; or evaluate with --objective {usual}") from None


def _with_defaults(given: Any, functions: Mapping[str, Any]) -> Objective:
    """Return an objective that the model was not trained with, and so has no settings for."""
    choice = choose(OBJECTIVE, given)
    try:
        return TrainConfig.parse({"objective": choice, **functions}).make_objective()
    except InputError as error:
        if _takes_rewards(choice.kind) and "rewards" not in functions:
            raise InputError("there is no reward to measure; add --reward FILE.py:NAME") from None
        if functions:
            raise
        raise InputError(
            f"{str(error).partition(';')[0]}, and eval takes an objective's settings only from a "
            "run that has trained with it; name such a run, or leave out --objective"
        ) from None


def _members(settings: Mapping[str, Any]) -> list[str]:
    """Return the rewards' names without their files, which may have moved."""
    return [name.rpartition(":")[2] for name in named("rewards", settings.get("rewards", []))]


def _refusal(functions: Mapping[str, list[str]]) -> str:
    keys = [key for key in _FUNCTIONS if key in functions]
    flags = " ".join(f"{_FUNCTIONS[key]} {as_typed(x)}" for key in keys for x in functions[key])
    return "a stored run cannot have code imported; give its functions again" + (
        f", as keywords of evaluate or as with: {flags}" if flags else ""
    )


def _trained_with(store: Store, request: Request) -> Objective:
    """Return the objective of the run that wrote `store`, or the one that stands in for it."""
    own = _config_of(store).get("train", {}).get("objective", OBJECTIVE.default)
    is_named_again = identity_of(OBJECTIVE, request.objective) == identity_of(OBJECTIVE, own)
    return _objective(store, request.objective if is_named_again else None)
