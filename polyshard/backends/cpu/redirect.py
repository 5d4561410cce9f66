"""Sending one thread's calls of a backend's methods elsewhere, while other threads go on."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

Methods: TypeAlias = Mapping[str, Callable[..., Any]]

_instead: ContextVar[Methods | None] = ContextVar("instead", default=None)
_one_at_a_time: WeakKeyDictionary[Any, threading.RLock] = WeakKeyDictionary()  # by backend


@contextmanager
def redirected(ops: Any, methods: Methods) -> Iterator[None]:
    """Have this thread call `methods` in place of those of `ops` that have their names.

    Layers keep their backend, so the object itself changes. Outside, a call costs nothing more.
    """
    with _one_at_a_time.setdefault(ops, threading.RLock()):
        before = {name: vars(ops)[name] for name in methods if name in vars(ops)}
        vars(ops).update({name: partial(_call, name, getattr(ops, name)) for name in methods})
        try:
            with _using(methods):
                yield
        finally:
            for name in methods:
                del vars(ops)[name]
            vars(ops).update(before)


def undirected() -> AbstractContextManager[None]:
    """Return a context in which the backend's own methods serve again."""
    return _using(None)


@contextmanager
def _using(methods: Methods | None) -> Iterator[None]:
    token = _instead.set(methods)
    try:
        yield
    finally:
        _instead.reset(token)


def _call(name: str, own: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    methods = _instead.get()
    return (methods[name] if methods else own)(*arguments, **keywords)
