"""From `train.freeze` and an adapter to the parameters and blocks that do not train."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase

from polyshard.core.errors import InputError
from polyshard.core.nn.lora import FACTORS, Adapter
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.paths import prefixes
from polyshard.core.pipeline.placement import Frozen
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models.build import build_empty
from polyshard.models.spec import Spec


def find_frozen(spec: Spec, patterns: Sequence[str], adapter: Adapter | None = None) -> Frozen:
    """A pattern matches a logical name, or the path of a module above it.

    A tied weight has several names, and is frozen if any of them matches.
    """
    if not patterns and not adapter:
        return Frozen()
    model = build_empty(spec, shape_mesh(), frozen=Frozen(adapter=adapter))
    names: dict[str, set[str]] = {}  # from a logical name to all that a pattern may match
    for block in model.blocks:
        for p in model.declared([block]):
            for logical, name in ((x, name) for x in p.logical_names for name in (x, p.name)):
                for alias in (name, block.path + name.removeprefix(block.name)):
                    names.setdefault(logical, set()).update(prefixes(alias))
    matched = {name for name in names if adapter and not adapter.owns(name)}
    matched |= {p.name for p in model.declared() if p.sharding.is_buffer}
    for pattern in patterns:
        found = {name for name in names if any(fnmatchcase(x, pattern) for x in names[name])}
        if not found:
            raise InputError(
                f"train.freeze has {pattern!r}, which matches no weight of this {spec.model_type}; "
                + _advice(pattern, sorted(set().union(*names.values())))
            )
        matched |= found
    if matched == names.keys():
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
