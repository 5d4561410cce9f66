"""The dotted paths that name modules and weights, such as `model.layers.0.mlp`."""

import itertools
from collections.abc import Iterator


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def leaf(path: str) -> str:
    return path.rpartition(".")[2]


def is_within(path: str, outer: str) -> bool:
    return not outer or path == outer or path.startswith(f"{outer}.")


def prefixes(path: str) -> Iterator[str]:
    """Yield the paths that lead to `path`: for `a.b.c`, they are `a`, `a.b` and `a.b.c`."""
    return itertools.accumulate(path.split("."), "{}.{}".format)


def suffixes(path: str) -> Iterator[str]:
    """Yield the ends of `path`: for `a.b.c`, they are `c`, `b.c` and `a.b.c`."""
    return itertools.accumulate(reversed(path.split(".")), "{1}.{0}".format)
