"""Finding the parameters and blocks that `train.freeze` or a conversion keeps from training."""

import difflib
import fnmatch
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Protocol

from polyshard.core.errors import InputError
from polyshard.core.nn.conversion import Conversion
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.paths import prefixes
from polyshard.core.pipeline.placement import Frozen
from polyshard.core.pipeline.stage import Stage
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models.build import build_empty
from polyshard.models.spec import Spec

_LONGEST = 500  # characters in a pattern
_MOST_PATTERNS = 1000  # with wildcards


class Tuning(Conversion, Protocol):
    """A conversion that freezes a model and adds parameters to train instead, as LoRA does."""

    def adds(self, name: str) -> bool:
        """Return whether a logical tensor is one that the conversion has added."""

    def owns(self, name: str) -> bool:
        """Return whether a logical tensor trains: an added one, or one of the base's."""


def find_frozen(spec: Spec, patterns: Sequence[str], tuning: Tuning | None = None) -> Frozen:
    """Return the parts that the `patterns` of `train.freeze`, and any `tuning`, freeze.

    A pattern matches a logical name, or the path of a module above it. A tied weight has several
    names, and is frozen if any of them matches.
    """
    if not patterns and not tuning:
        return Frozen()
    _check_limits(patterns)
    model = build_empty(spec, shape_mesh(), frozen=Frozen(conversion=tuning))
    names = _names_by_path(model)
    everything = set().union(*names.values())
    matched = {p.name for p in model.declared() if p.sharding.is_buffer}
    if tuning:
        matched |= {name for name in everything if not tuning.owns(name)}
    for pattern in dict.fromkeys(patterns):
        paths = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not paths:
            raise InputError(
                f"train.freeze has {pattern!r}, which matches no weight of this {spec.model_type}; "
                + _advice(pattern, sorted(names))
            )
        matched.update(*(names[path] for path in paths))
    if matched == everything:
        raise InputError("train.freeze matches every weight, so nothing would train; narrow it")

    parameters = frozenset(p.name for p in model.declared() if _is_frozen(p, matched))
    blocks, matrices = set(), set()
    for block in model.blocks:
        trained = [p for p in model.declared([block]) if p.name not in parameters]
        if not trained:
            blocks.add(block.path)
        if tuning and all(tuning.adds(p.name) or len(p.shape) == 1 for p in trained):
            matrices.add(block.path)
    return Frozen(parameters, frozenset(blocks), tuning, frozenset(matrices))


def _names_by_path(model: Stage) -> dict[str, set[str]]:
    """Map each path that a pattern may match to the logical tensors at or below it."""
    names: dict[str, set[str]] = {}
    for block in model.blocks:
        for p in model.declared([block]):
            for logical in p.logical_names:
                aliases = [logical, p.name]
                aliases += [block.path + name.removeprefix(block.name) for name in aliases]
                for alias in aliases:
                    for path in prefixes(alias):
                        names.setdefault(path, set()).add(logical)
    return names


def is_matched(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(path, pattern) for path in prefixes(name) for pattern in patterns)


def _check_limits(patterns: Sequence[str]) -> None:
    if max(map(len, patterns), default=0) > _LONGEST:
        raise InputError(
            f"train.freeze has a pattern longer than the limit of {_LONGEST} characters; shorten it"
        )
    if sum(not set(pattern).isdisjoint("*?[") for pattern in patterns) > _MOST_PATTERNS:
        raise InputError(
            f"train.freeze is past the limit of {_MOST_PATTERNS:,} patterns with wildcards; give "
            "wider ones, or whole names"
        )


def _advice(pattern: str, paths: Sequence[str]) -> str:
    if any(fnmatchcase(path, f"*.{pattern}") for path in paths):
        return f"did you mean {'*.' + pattern!r}?"
    if close := difflib.get_close_matches(pattern, paths, n=1):
        return f"did you mean {close[0]!r}?"
    modules = {path.split(".")[-2] for path in paths if path.endswith(".weight")}
    return f"its modules' names end in {', '.join(sorted(modules))}"


def _is_frozen(parameter: Parameter, matched: set[str]) -> bool:
    parts = set(parameter.logical_names)
    if parts & matched and parts - matched:
        raise InputError(
            f"train.freeze matches {min(parts & matched)} and not {min(parts - matched)}, which "
            "are fused into one tensor; freeze both or neither"
        )
    return parts <= matched
