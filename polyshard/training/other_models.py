"""The stored models that an objective runs beside the one that trains, such as a teacher."""

from __future__ import annotations

from collections.abc import Mapping

from polyshard.core.errors import InputError
from polyshard.core.parallel.layout import Layout
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models.build import build_empty
from polyshard.objectives.objective import Objective
from polyshard.weights.loading import open_store
from polyshard.weights.sources.store import Store, Weights


def open_other_models(objective: Objective) -> dict[str, Store]:
    """Open what the objective's names stand for at this moment."""
    return {name: open_store(name) for name in objective.other_models}


def check_loadable(stores: Mapping[str, Store], layout: Layout) -> None:
    """Refuse a model whose tensors do not match its config, or which the layout cannot divide."""
    for name, store in stores.items():
        spec = store.spec()
        Weights(store, spec)
        try:
            build_empty(spec, shape_mesh(layout))
        except InputError as error:
            raise InputError(f"{name} runs in the same layout, and there {error}") from None
