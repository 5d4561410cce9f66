"""Sharding and patching transformers' own models, through the backend of their framework."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polyshard.core.errors import InputError
from polyshard.core.parallel.mesh import Mesh, check_mesh, check_stand_alone
from polyshard.core.registry import discover


def shard(model: Any, mesh: Mesh, policy: Mapping[str, str] | None = None) -> Any:
    """Make `model` tensor-parallel in place, and return it. Every rank calls this."""
    check_stand_alone(check_mesh(mesh, "shard"), "shard")
    return _support_for(model).shard(model, mesh, policy)


def patch(model: Any) -> Any:
    """Give a decoder fused attention and norms in place, and return it."""
    return _support_for(model).patch(model)


def unpatch(model: Any) -> Any:
    """Undo `patch`."""
    return _support_for(model).unpatch(model)


def _support_for(model: Any) -> Any:
    """Import the module that works on transformers' models of the framework of `model`."""
    packages = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    for plugin in discover().backends.values():
        if plugin.huggingface and {plugin.framework, "transformers"} <= packages:
            return plugin.huggingface()
    raise InputError(
        f"a {type(model).__name__} is not a transformers model; give one, such as from_pretrained "
        "returns"
    )
