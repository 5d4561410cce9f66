"""From the keys of [lora] to a model's adapter. Modules are matched by name, as in PEFT."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, field_validator

from polyshard.console import warn_once
from polyshard.core.errors import InputError, suggest
from polyshard.core.experts.router import Router
from polyshard.core.nn.layers import Projection, VocabParallelEmbedding
from polyshard.core.nn.loss import LMHead
from polyshard.core.nn.module import walk
from polyshard.core.paths import parent, prefixes, suffixes
from polyshard.core.pipeline.placement import Placement
from polyshard.core.shapes.backend import shape_mesh
from polyshard.lora.factors import FACTORS, Adapter, matrices
from polyshard.lora.patterns import Matcher
from polyshard.models.build import build_empty
from polyshard.models.freezing import find_frozen
from polyshard.models.interface.model import Model
from polyshard.models.spec import Spec
from polyshard.settings import Probability, Settings

Rank = Annotated[int, Field(gt=0, le=16384)]

ALL_LINEAR = "all-linear"
_OF_PEFT = {"target_modules": "targets", "modules_to_save": "also_train", "use_rslora": "rslora"}
_OF_PEFT |= {"lora_alpha": "alpha", "lora_dropout": "dropout"}


class LoraConfig(Settings):
    r: Rank = 8
    alpha: PositiveFloat = 16
    dropout: Probability = 0.0
    targets: list[str] | str = ALL_LINEAR
    rslora: bool = False
    also_train: list[str] = Field([])

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        if key := min(values.keys() & _OF_PEFT, default=None):
            raise InputError(f"unknown key {key!r}; here that is called {_OF_PEFT[key]}")
        return dict(values)

    @field_validator("targets", "also_train", mode="before")
    @classmethod
    def _names(cls, value: Any, info: Any) -> Any:
        if isinstance(value, str):
            return value if info.field_name == "targets" else [value]
        is_collection = isinstance(value, list | tuple | set | frozenset)
        if not is_collection or not all(name and isinstance(name, str) for name in value):
            raise InputError(f'is {value!r}; give names of modules, such as ["q_proj", "lm_head"]')
        return sorted(value)

    def resolve(self, spec: Spec) -> Adapter:
        modules = Modules(spec)
        whole = modules.trained_whole(self.also_train, "lora.also_train")
        targets = modules.targeted(self.targets, whole, "lora.targets")
        if self.dropout and modules.stacks.keys() & targets:
            warn_once(
                "lora.dropout does not act on the routed experts' adapters; PEFT has none there"
            )
        ranks, alphas = dict.fromkeys(targets, self.r), dict.fromkeys(targets, float(self.alpha))
        return Adapter(ranks, alphas, self.dropout, self.rslora, whole)

    def continuing(self, stored: Adapter, spec: Spec, source: object) -> Adapter:
        """`stored`, with which the keys that were given must agree. Dropout is free to change."""
        given, modules = self.model_fields_set, Modules(spec)
        whole = modules.trained_whole(self.also_train, "lora.also_train")
        stored_whole = modules.whole_layers(stored)
        targets = modules.targeted(self.targets, stored_whole, "lora.targets")
        agrees = {
            "r": set(stored.ranks.values()) == {self.r},
            "alpha": set(stored.alphas.values()) == {self.alpha},
            "targets": set(targets) == set(stored.ranks),
            "rslora": self.rslora == stored.rslora,
            "also_train": set(whole) == stored_whole,
        }
        if key := next((key for key in agrees if key in given and not agrees[key]), None):
            raise InputError(
                f"lora.{key} is {getattr(self, key)!r}, and the adapter of {source} has "
                f"{modules.summary(stored)[key]!r}; leave it out to train that adapter on, or "
                "merge it with `polyshard export` and start a new one from the result"
            )
        return replace(stored, dropout=self.dropout) if "dropout" in given else stored


class Modules:
    """The modules of a model that hold weights, by their paths in Hugging Face's model."""

    def __init__(self, spec: Spec) -> None:
        self.spec, model = spec, build_empty(spec.with_untied_head(), shape_mesh())
        self.linear: list[str] = []
        self.embeddings: list[str] = []
        self.heads: list[str] = []
        self.routers: list[str] = []
        # Experts' stacked matrices, each with the names that one expert's parts have in files.
        self.stacks: dict[str, list[str]] = {}
        # PEFT would give each user of such a table an adapter of its own, or only one of them.
        self.shared: list[str] = []
        self.owners: dict[str, tuple[str, ...]] = {}  # each with all that it is fused with
        self.fused: dict[str, list[str]] = {}  # from the name that such a module has here
        self.transposed: set[str] = set()  # those stored as [inputs, outputs], as GPT-2's are
        uses = Counter(block.name for block in model.blocks)
        for block in model.blocks:
            if uses[block.name] > 1:
                self.shared += [block.name, block.path]
                continue
            for parameter in model.declared([block]):
                fused = tuple(map(parent, parameter.logical_names))
                self.owners |= dict.fromkeys(fused, fused)
                if parts := parameter.sharding.modules:
                    self.fused[parameter.name.split(".")[-2]] = list(parts)
                if parameter.sharding.stack:
                    self.stacks[fused[0]] = _names_in_files(spec, parameter.name)
                if parameter.sharding.transposed:
                    self.transposed.update(fused)
            for path, layer in walk(model.ops, model.module_of(block), block.path):
                if isinstance(layer, VocabParallelEmbedding):
                    self.embeddings.append(path)
                elif isinstance(layer, Projection):
                    found = self.heads if isinstance(layer, LMHead) else self.linear
                    found = self.routers if isinstance(layer, Router) else found
                    found += matrices(layer, path)
        for _, held in itertools.groupby(self.stacks, parent):  # one module in transformers
            self.owners |= dict.fromkeys(both := tuple(held), both)

    @property
    def adaptable(self) -> list[str]:
        return [*self.embeddings, *self.linear, *self.routers, *self.heads]

    @property
    def tables(self) -> list[str]:
        """The layers that have a row for each token."""
        return [*self.embeddings, *self.heads]

    def keeps_tied(self, adapter: Adapter) -> bool:
        """Whether the adapter trains the one table of a tied embedding and head."""
        return any(f"{path}.weight" in adapter.also_train for path in self.embeddings)

    def whole_layers(self, adapter: Adapter) -> set[str]:
        """Return the layers that train whole, with both users of a table that stays tied."""
        layers = {path for path in adapter.also_train if path in self.owners}
        return layers | set(self.tables) if self.keeps_tied(adapter) else layers

    def targeted(self, targets: Sequence[str] | str, whole: Collection[str], key: str) -> list[str]:
        """A name matches the end of a path. A single string may also be a regular expression."""
        found = set[str]()
        parts = {f"{parent(x)}.{leaf}": x for x, leaves in self.stacks.items() for leaf in leaves}
        adaptable = [*self.adaptable, *parts]
        paths = [*adaptable, *self.shared]
        matches: dict[str, list[str]] = {
            name: [] for name in ([targets] if isinstance(targets, str) else targets)
        }
        for path in paths:
            for name in matches.keys() & suffixes(path):
                matches[name].append(path)
        if isinstance(targets, str) and targets != ALL_LINEAR and not matches[targets]:
            matcher = Matcher()
            matches[targets] = [path for path in paths if matcher.fullmatch(key, targets, path)]
        for name, matched in matches.items():
            found.update(
                self.linear if name == ALL_LINEAR else self._checked(name, matched, adaptable, key)
            )
        for stack in sorted({parts[x] for x in found & parts.keys()} - found):
            leaves = self.stacks[stack]
            if missing := [x for x in leaves if f"{parent(stack)}.{x}" not in found]:
                raise InputError(
                    f"{key} leaves out the experts' {missing[0]}, and {' and '.join(leaves)} are "
                    "one matrix to their adapter; name both or neither"
                )
            found.add(stack)
        found.difference_update(whole)
        if not (chosen := [path for path in self.adaptable if path in found]):
            raise InputError(f"{key} leaves no layer to adapt; name one that does not train whole")
        return chosen

    def inside(self, names: Iterable[str]) -> dict[str, list[str]]:
        """For each name, return the layers at or inside the modules whose paths end in it."""
        found: dict[str, list[str]] = {name: [] for name in names}
        for path in (*self.owners, *self.shared) if found else ():
            for name in found.keys() & endings(prefixes(path)):
                found[name].append(path)
        return found

    def trained_whole(self, names: Sequence[str], key: str) -> tuple[str, ...]:
        found = set[str]()
        for name, matched in self.inside(names).items():
            found.update(self._checked(name, matched, self.owners, key))
        for path in sorted(found):
            if others := [other for other in self.owners[path] if other not in found]:
                raise InputError(
                    f"{key} has {path} and not {others[0]}, which are fused into one tensor; name "
                    "both or neither"
                )
        return tuple(path for path in self.owners if path in found)

    def _checked(
        self, name: str, matched: list[str], known: Collection[str], key: str
    ) -> list[str]:
        kind = self.spec.model_type
        if path := next((path for path in matched if path in self.shared), None):
            raise InputError(
                f"{key} has {name!r}, and {path} is a table that the encoder and the decoder of "
                f"{kind} share, which an adapter cannot change; leave it out"
            )
        if not matched:
            leaves = dict.fromkeys(path.rpartition(".")[2] for path in known)
            fix = (
                f"name its parts, {self.fused[name]}"
                if name in self.fused
                else suggest(name, leaves)
            )
            raise InputError(
                f"{key} has {name!r}, which matches no such layer of this {kind}; {fix}"
            )
        return matched

    def short_names(self, paths: Collection[str], by_letters: bool = False) -> list[str]:
        """The shortest ends of `paths` that match no other module, as targets or `by_letters`."""
        if not (paths := set(paths)):
            return []
        everything = [*self.owners, *self.shared]
        others = {x for path in everything if path not in paths for x in prefixes(path)}
        others |= {x for path in paths for x in prefixes(path) if x != path}
        taken = set(endings(others) if by_letters else itertools.chain(*map(suffixes, others)))
        return sorted({next((x for x in suffixes(path) if x not in taken), path) for path in paths})

    def summary(self, adapter: Adapter) -> dict[str, Any]:
        """Under the keys of [lora]. Where layers differ in rank or alpha, each has its own."""
        r, alpha = (
            dict(values) if len(set(values.values())) > 1 else next(iter(values.values()))
            for values in (adapter.ranks, adapter.alphas)
        )
        return {
            "r": r,
            "alpha": alpha,
            "targets": self.short_names(adapter.ranks),
            "rslora": adapter.rslora,
            "also_train": self.short_names(self.whole_layers(adapter), by_letters=True),
        }

    def spec_with(self, adapter: Adapter) -> Spec:
        """An adapter that changes a tied embedding or head changes that one alone, as in PEFT."""
        changed = {*adapter.ranks, *adapter.also_train} & set(self.tables)
        is_untied = changed and self.spec.tie_word_embeddings
        return self.spec.with_untied_head() if is_untied else self.spec


def endings(paths: Iterable[str]) -> Iterator[str]:
    """Yield every end of each path, letter by letter, as PEFT matches `modules_to_save`."""
    return (path[start:] for path in paths for start in range(len(path)))


def _names_in_files(spec: Spec, name: str) -> list[str]:
    stored = next((x for end, x in spec.in_files.items() if name.endswith(end)), ())
    return [part.split(".")[-2] for part in ([stored] if isinstance(stored, str) else stored)]


def add_lora(model: Model, **keys: Any) -> Model:
    """Freeze `model` and give it an adapter, in place. It takes the keys of [lora].

    Every rank calls it, before it makes an optimizer or wraps any layer.
    """
    if not isinstance(model, Model):
        raise InputError(
            f"add_lora takes a model from polyshard.load or polyshard.build, not a "
            f"{type(model).__name__}; PEFT adapts other models"
        )
    if model.adapter:
        raise InputError(
            "this model has an adapter already; train that on, or merge it with `polyshard export`"
        )
    adapter = LoraConfig.parse(keys, "lora").resolve(model.spec)

    def check() -> None:
        for block in model.blocks:
            for path, layer in walk(model.ops, model.module_of(block), block.path):
                if layer.bound_path != path:
                    raise InputError(f"{path} has been wrapped or replaced; call add_lora first")

    model.mesh.world.together(check)
    adapt(model, adapter)
    for parameter in model.declared():
        if parameter.name.endswith(FACTORS):
            parameter.initialise(model.seed)
    return model


def adapt(model: Model, adapter: Adapter) -> None:
    """Its factors are in fp32, whatever the base is in, and are left unfilled."""
    spec, before = Modules(model.spec).spec_with(adapter), model.placement
    held = {block.path for block in before.blocks}  # it may be a half
    blocks = [block for block in spec.blocks() if block.path in held]
    layers = [sum(block.is_layer for block in stage) for stage in before.stages]
    # A user's loop may unfreeze anything later, so gradients still pass through every block.
    frozen = find_frozen(spec, (), adapter)._replace(blocks=frozenset())
    for block in model.blocks:
        if any(new.path == block.path and new.name != block.name for new in blocks):  # now untied
            head, ops = model.module_of(block), model.ops
            tied, head.weight = (
                head.weight,
                ops.parameter(tuple(head.weight.shape), model.mesh.precision),
            )
            with ops.no_grad():
                ops.overwrite(head.weight, tied)
    model.spec = spec
    model.adapt(Placement(blocks, before.ranks, layers, before.chunks, frozen))
