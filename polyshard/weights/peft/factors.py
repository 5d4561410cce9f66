"""Matching the factors in PEFT's file to a model's layers."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache

from polyshard.core.errors import InputError
from polyshard.core.paths import leaf
from polyshard.lora.adapter import FACTORS
from polyshard.lora.targets import ALL_LINEAR, Modules
from polyshard.storage.hub import ADAPTER_CONFIG
from polyshard.weights.peft import experts
from polyshard.weights.peft.config import MERGE, Rules
from polyshard.weights.peft.experts import Pair
from polyshard.weights.peft.views import WEIGHTS, View, older_paths, wrappers
from polyshard.weights.sources.store import Store

_EXPERT = re.compile(r"(?<=\.experts\.)\d{1,6}(?=\.)")
_USE_OWN_CONFIG = "use the config that these weights were saved with"


class Factors:
    """The factors, the rank and the alpha of each adapted layer, by its path in the model.

    `stored` has the file's factors. `is_transposed` is what the config says of the layout of
    stacked experts. Errors continue a sentence that begins with the adapter's name.
    """

    def __init__(
        self,
        stored: Mapping[str, View],
        rules: Rules,
        modules: Modules,
        base: Store,
        is_transposed: bool | None,
    ) -> None:
        self.rules, self.modules, self.base = rules, modules, base
        self.pairs: dict[str, Pair] = {}
        self.ranks: dict[str, int] = {}
        self.alphas: dict[str, float] = {}
        self.partial_stacks: list[str] = []  # stacks with only gate, or only up, adapted
        self._older = {x: older_paths(modules.spec, x) for x in (*modules.routers, *modules.stacks)}
        self._stored = self._by_module(stored)
        self._paths = self._find_paths()  # from the file's name for a module to ours
        named = {name: self._as_named(name) for name in self._stored}
        ranks, alphas = rules.ranks(named.values()), rules.alphas(named.values())
        self._settings = {name: (ranks[x], alphas[x]) for name, x in named.items()}
        apart: dict[str, list[str]] = {}  # the modules of stacks that are stored expert by expert
        for name, path in self._paths.items():
            if _EXPERT.search(name):
                apart.setdefault(path, []).append(name)
            else:
                self.pairs[path] = self._stored[name]
                self.ranks[path], self.alphas[path] = self._settings[name]
        self._unflatten(is_transposed)
        for path, names in apart.items():
            self._stack_experts(path, names)

    @property
    def tensors(self) -> dict[str, View]:
        pairs = self.pairs.items()
        return {path + end: x for path, pair in pairs for end, x in zip(FACTORS, pair, strict=True)}

    def check_targets(self, exempt: Collection[str]) -> None:
        """Refuse a config and a file that disagree on the adapted modules, apart from `exempt`."""
        config, modules, rules = self.rules.config, self.modules, self.rules
        if config.target_modules is None and not config.target_parameters:
            return
        linear = set(modules.linear)
        wrong = []
        for name, path in self._paths.items():
            is_module = name not in modules.stacks
            if config.target_modules == ALL_LINEAR:  # routers were linear in transformers 4
                is_module = is_module and (path in linear or path in self._older)
            if not (
                self._is_parameter(name) or (is_module and rules.targets(name)) or path in exempt
            ):
                wrong.append(name)
        for path in modules.adaptable:
            if path in self.pairs or path in exempt:
                continue
            is_module = path not in modules.stacks
            if config.target_modules == ALL_LINEAR:
                is_module = is_module and path in linear
            names = path, *self._older.get(path, ())
            if self._is_parameter(path) or (is_module and all(map(rules.targets, names))):
                wrong.append(path)
        if wrong:
            raise disagreement(min(wrong))

    def _by_module(self, stored: Mapping[str, View]) -> dict[str, Pair]:
        """Pair the file's A and B tensors, by the name of the module that they adapt."""
        stacks = wrappers(filter(self.rules.targets_parameter, self.modules.stacks))
        of_wrapper = {wrapper: path for path, wrapper in stacks.items()}
        found = {}
        for holder in dict.fromkeys(name.rsplit(".", 2)[0] for name in stored):
            if missing := [holder + end for end in FACTORS if holder + end not in stored]:
                raise InputError(f"has no tensor {missing[0]}; save the adapter again")
            name = of_wrapper.get(holder) or holder.replace(".base_layer", "")
            found[name] = Pair(*(stored[holder + end] for end in FACTORS))
        if not found:
            raise InputError(f"has no lora_A tensor in its {WEIGHTS}; save the adapter again")
        return found

    def _find_paths(self) -> dict[str, str]:
        ours = {path: path for path in self.modules.adaptable}
        ours |= {name: path for path, names in self._older.items() for name in names}
        paths = {name: ours.get(_EXPERT.sub("{}", name), "") for name in self._stored}
        if unknown := [name for name, path in paths.items() if not path or "{" in name]:
            raise InputError(
                f"adapts {min(unknown)}, which cannot be adapted in its base {self.base.source}; "
                f"check base_model_name_or_path, or {MERGE}"
            )
        return paths

    def _is_parameter(self, name: str) -> bool:
        """Return whether `target_parameters` selects a layer.

        A stack of experts is itself a parameter, while other layers have theirs as `weight`.
        """
        is_stack = name in self.modules.stacks and self.rules.targets_parameter(name)
        return is_stack or self.rules.targets_parameter(f"{name}.weight")

    def _as_named(self, name: str) -> str:
        """Return the name by which the config's rank and alpha patterns know a module."""
        return f"{name}.weight" if self.rules.targets_parameter(f"{name}.weight") else name

    def _stack_shape(self, path: str) -> tuple[int, ...]:
        """Return a stack's numbers of experts, outputs and inputs."""
        if f"{path}.weight" not in self.base.headers:
            raise InputError(f"adapts {path}, which its base {self.base.source} lacks; check that")
        count, *sizes = self.base.headers[f"{path}.weight"].shape
        return count, *(sizes[::-1] if path in self.modules.transposed else sizes)

    def _unflatten(self, is_transposed: bool | None) -> None:
        """Reshape the factors of stacked experts from PEFT's matrices to stacks.

        The shapes tell the layout unless every matrix is square. They overrule the version, since
        transformers has patched some releases of PEFT.
        """
        stacks = [path for path in self.pairs if path in self.modules.stacks]
        layouts = {False, True}
        for path in stacks:
            count, outputs, inputs = self._stack_shape(path)
            pair = self.pairs[path]
            flat = count * self.ranks[path]
            fits = {False: pair.fits(flat, outputs, inputs), True: pair.fits(flat, inputs, outputs)}
            layouts = {layout for layout in layouts if fits[layout]}
            if not layouts:
                raise _misfit(path, pair, flat, outputs, inputs)
        if len(layouts) == 1:
            (is_transposed,) = layouts
        elif self.modules.transposed.issuperset(stacks):  # as older releases took all stacks to be
            is_transposed = False
        if stacks and is_transposed is None:
            raise InputError(
                f"adapts square {leaf(stacks[0])} matrices, whose factors PEFT "
                f"{experts.LAYOUT_VERSION} turned round, and does not tell which way round they "
                f"are; set peft_version in its {ADAPTER_CONFIG} to the release that saved it"
            )
        whole = lru_cache(maxsize=1)(View.whole)
        for path in stacks:
            pair = self.pairs[path]
            count = self._stack_shape(path)[0]
            self.pairs[path] = experts.unflattened(pair, count, bool(is_transposed), whole)

    def _stack_experts(self, path: str, names: list[str]) -> None:
        """Join the factors that transformers 4 had for each expert, and keep their scale."""
        count, outputs, inputs = shape = self._stack_shape(path)
        divisor: Callable[[int], float] = math.sqrt if self.rules.config.use_rslora else float
        scales = {x: self._settings[x][1] / divisor(self._settings[x][0]) for x in names}
        scale = scales[names[0]]
        forms = self._older[path]
        parts: list[dict[int, tuple[Pair, float]]] = [{} for _ in forms]
        for part, form in zip(parts, forms, strict=True):
            for expert in range(count):
                name = form.format(expert)
                if name in scales:
                    pair = self._stored[name]
                    rank, _ = self._settings[name]
                    needed = outputs // len(forms), inputs
                    if not pair.fits(rank, *needed):
                        raise _misfit(name, pair, rank, *needed)
                    part[expert] = pair, scales.pop(name) / scale
                elif self.rules.targets(name):
                    raise disagreement(name)
        if scales or path in self.pairs:
            raise InputError(f"has factors that fit no expert of {path}; {_USE_OWN_CONFIG}")
        self.pairs[path] = pair = experts.stacked(parts, shape)
        self.ranks[path] = rank = pair.a.header.shape[1]
        self.alphas[path] = scale * divisor(rank)
        if not all(parts):
            self.partial_stacks.append(path)


def disagreement(path: str) -> InputError:
    """Return the error for a module that only one of the config and the file has as adapted."""
    return InputError(
        f"has an {ADAPTER_CONFIG} and an {WEIGHTS} that disagree on whether {path} is adapted; "
        f"{_USE_OWN_CONFIG}, or correct its target_modules"
    )


def _misfit(name: str, pair: Pair, rank: int, outputs: int, inputs: int) -> InputError:
    return InputError(
        f"has factors of shapes {pair.a.header.shape} and {pair.b.header.shape} for {name}, where "
        f"{(rank, inputs)} and {(outputs, rank)} are needed; {_USE_OWN_CONFIG}"
    )
