"""From `train.freeze` and an adapter to the parameters and blocks that do not train."""

import difflib
import fnmatch
from collections.abc import Sequence
from fnmatch import fnmatchcase

from polyshard.core.errors import InputError
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.paths import prefixes
from polyshard.core.pipeline.placement import Frozen
from polyshard.core.shapes.backend import shape_mesh
from polyshard.lora.factors import FACTORS, Adapter
from polyshard.lora.patterns import MOST_PATTERNS
from polyshard.models.build import build_empty
from polyshard.models.spec import Spec

_LONGEST = 500  # characters in a pattern


def find_frozen(spec: Spec, patterns: Sequence[str], adapter: Adapter | None = None) -> Frozen:
    """A pattern matches a logical name, or the path of a module above it.

    A tied weight has several names, and is frozen if any of them matches.
    """
    if not patterns and not adapter:
        return Frozen()
    _check_limits(patterns)
    model = build_empty(spec, shape_mesh(), frozen=Frozen(adapter=adapter))
    names: dict[str, set[str]] = {}  # from each path that a pattern may match to its logical names
    for block in model.blocks:
        for p in model.declared([block]):
            for logical, name in ((x, name) for x in p.logical_names for name in (x, p.name)):
                for alias in (name, block.path + name.removeprefix(block.name)):
                    for path in prefixes(alias):
                        names.setdefault(path, set()).add(logical)
    everything = set().union(*names.values())
    matched = {name for name in everything if adapter and not adapter.owns(name)}
    matched |= {p.name for p in model.declared() if p.sharding.is_buffer}
    for pattern in dict.fromkeys(patterns):
        if not (paths := [pattern] if pattern in names else fnmatch.filter(names, pattern)):
            raise InputError(
                f"train.freeze has {pattern!r}, which matches no weight of this {spec.model_type}; "
                + _advice(pattern, sorted(names))
            )
        matched.update(*(names[path] for path in paths))
    if matched == everything:
        raise InputError("train.freeze matches every weight, so nothing would train; narrow it")
    parameters = frozenset(p.name for p in model.declared() if _is_frozen(p, matched))
    trained = {
        b.path: [p for p in model.declared([b]) if p.name not in parameters] for b in model.blocks
    }
    blocks = frozenset(path for path, held in trained.items() if not held)
    adapted = frozenset(
        path
        for path, held in trained.items()
        if adapter and all(p.name.endswith(FACTORS) or len(p.shape) == 1 for p in held)
    )
    return Frozen(parameters, blocks, adapter, adapted)


def is_matched(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(path, pattern) for path in prefixes(name) for pattern in patterns)


def _check_limits(patterns: Sequence[str]) -> None:
    if max(map(len, patterns), default=0) > _LONGEST:
        raise InputError(
            f"train.freeze has a pattern longer than the limit of {_LONGEST} characters; shorten it"
        )
    if sum(not set(pattern).isdisjoint("*?[") for pattern in patterns) > MOST_PATTERNS:
        raise InputError(
            f"train.freeze is past the limit of {MOST_PATTERNS:,} patterns with wildcards; give "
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
