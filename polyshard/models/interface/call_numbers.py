"""Numbering a user's calls of a model, since a call's number is part of its dropout's address.

A framework's activation checkpointing repeats calls during the backward pass, and a repeated call
must get the masks that it had at first. The Python stack shows which checkpoints a call runs in.
Each of those keeps the addresses of its calls in order, and its recomputation reads them back.
"""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Iterator
from numbers import Integral
from types import FrameType
from typing import Any, NamedTuple

from polyshard.core.errors import InputError
from polyshard.core.nn.dropout import Dropout
from polyshard.core.nn.module import walk


class Address(NamedTuple):
    seed: int
    number: int


# The calls made in each live checkpoint, by the id of the object that the backend knows it by.
_made: dict[int, list[Address]] = {}


def next_call(model: Any) -> Address:
    """Return a call's seed and number. A new call in training mode adds 1 to `model.calls`."""
    for name, value in {"seed": model.seed, "calls": model.calls}.items():
        if not isinstance(value, Integral):
            raise InputError(f"model.{name} is {value!r}; set it to a whole number, such as 0")
    entered: list[list[Address]] = []
    address = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        found = model.ops.checkpoint_at(frame)
        if found is None:
            continue
        checkpoint, keeper = found
        if keeper is None:
            address = next(_left_to_repeat(frame, checkpoint), None)
            if address is None and model.training and _is_random(model):
                raise InputError(
                    "a model with dropout is called during a backward pass, and the call that "
                    "this repeats is unknown; use the framework's own activation checkpointing "
                    "around code that makes the same calls each time, or call model.eval()"
                )
            break
        entered.append(_record_of(checkpoint, keeper))
    if address is None:
        if model.training:
            model.calls += 1
        address = Address(int(model.seed), int(model.calls))
    for record in entered:
        record.append(address)
    return address


def _record_of(checkpoint: object, keeper: object) -> list[Address]:
    if id(checkpoint) not in _made:
        _made[id(checkpoint)] = []
        weakref.finalize(keeper, _made.pop, id(checkpoint))
    return _made[id(checkpoint)]


def _left_to_repeat(frame: FrameType, checkpoint: object) -> Iterator[Address]:
    """Return the calls that the recomputation in `frame` has yet to make.

    They are kept with the frame, since a recomputation may stop early, and may be run again.
    """
    left: Iterator[Address] = frame.f_locals.setdefault(
        __name__, iter(_made.get(id(checkpoint), []))
    )
    return left


def _is_random(model: Any) -> bool:
    layers = (layer for _, layer in walk(model.ops, model, ""))
    return any(x.p if isinstance(x, Dropout) else getattr(x, "jitter", 0) for x in layers)
