"""Recognising what a user has wrapped around a call: activation checkpointing, and DDP."""

from __future__ import annotations

import weakref
from types import FrameType
from typing import Any

import torch

from polyshard.core.backend import Tensor

_synced: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def checkpoint_at(frame: FrameType) -> tuple[object, object] | None:
    """Implement `Backend.checkpoint_at`.

    A reentrant checkpoint, of PyTorch or of another library, is an autograd function and is known
    by its context. A non-reentrant one is known by the record that PyTorch keeps of it.
    """
    code = frame.f_code
    if code.co_name in ("forward", "backward") and code.co_varnames[:1] == ("ctx",):
        ctx = frame.f_locals.get("ctx")
        if isinstance(ctx, torch.autograd.function.FunctionCtx):
            return ctx, ctx if code.co_name == "forward" else None
    if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
        if code.co_name == "unpack_hook":
            return frame.f_locals.get("frame"), None
        steps = getattr(frame.f_locals.get("gen"), "gi_frame", None)
        if steps is not None and (record := steps.f_locals.get("new_frame")) is not None:
            return record, record
    # On a GPU a backward pass has a thread of its own, so no frame need show it.
    is_in_backward = frame.f_back is None and torch._C._current_graph_task_id() != -1
    return (None, None) if is_in_backward else None


def ddp_ranks(wrapper: Any, parameter: Tensor) -> list[int]:
    """Return the ranks of a `DistributedDataParallel`, or none if it leaves `parameter` alone."""
    if wrapper not in _synced:
        named, ignored = wrapper.module.named_parameters(), wrapper.parameters_to_ignore
        _synced[wrapper] = {id(p) for name, p in named if name not in ignored}
    if id(parameter) not in _synced[wrapper]:
        return []
    return list(torch.distributed.get_process_group_ranks(wrapper.process_group))
