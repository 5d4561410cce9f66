"""LoRA: a frozen matrix W acts as W + scale * B @ A, where A and B have a low rank and train.

Each logical matrix has its own factors, under PEFT's names, whether or not it is fused here.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from polyshard.core.nn.conversion import CurrentBatch
from polyshard.core.nn.layers import Projection
from polyshard.core.nn.module import Container, Module
from polyshard.core.nn.quantised import hold_in_nf4
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split
from polyshard.core.paths import leaf, parent
from polyshard.core.pipeline.stage import Stage
from polyshard.lora.factors import add_factors
from polyshard.lora.product import LoraProduct, Target

FACTORS = ".lora_A.weight", ".lora_B.weight"  # the ends of the factors' names


@dataclass(frozen=True)
class Adapter:
    """The conversion that gives a model LoRA. Modules are named as in Hugging Face's model."""

    ranks: Mapping[str, int]  # of each target
    alphas: Mapping[str, float]
    dropout: float = 0.0
    rslora: bool = False
    # The layers that train whole. A tied table that stays tied is named by its weight instead.
    also_train: Sequence[str] = ()
    quantised: Sequence[str] = ()  # the frozen matrices that are held in NF4, as in QLoRA

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Adapter:
        lists = {key: tuple(x) for key, x in record.items() if isinstance(x, list)}
        return cls(**{**record, **lists})

    def record(self) -> dict[str, Any]:
        """Return the adapter as a checkpoint stores it, and as digests include it."""
        return {key: x for key, x in asdict(self).items() if x or key != "quantised"}

    @property
    def of_base(self) -> Adapter | None:
        """The conversion that only quantises the base, if this one does that."""
        return replace(self, ranks={}, alphas={}) if self.quantised else None

    def scale(self, target: str) -> float:
        rank = self.ranks[target]
        return self.alphas[target] / (math.sqrt(rank) if self.rslora else rank)

    def adds(self, name: str) -> bool:
        """Whether a logical tensor is one of the factors, which the base does not have."""
        return name.endswith(FACTORS)

    def owns(self, name: str) -> bool:
        """Whether a logical tensor trains with the adapter, and is stored in it."""
        return self.adds(name) or not self._trained_whole.isdisjoint((name, parent(name)))

    @cached_property
    def _trained_whole(self) -> frozenset[str]:
        return frozenset(self.also_train)

    @cached_property
    def _quantised(self) -> frozenset[str]:
        return frozenset(self.quantised)

    def convert(self, layers: Mapping[str, Module], mesh: Mesh, current: CurrentBatch) -> None:
        """Wrap the products of one block's layers, for a 4-bit base and for the factors."""
        for path, layer in layers.items():
            if not isinstance(layer, Projection):
                continue
            if self._quantised.issuperset(matrices(layer, path)):
                hold_in_nf4(layer)
            parts: list[Target | Split] = []
            for name, splits in matrices(layer, path).items():
                if name not in self.ranks:
                    parts += splits
                    continue
                holder: Any = layer
                if name != path:  # a fused part, whose factors go where PEFT would have them
                    holder = Container(mesh)
                    setattr(layers[parent(name)], leaf(name), holder)
                add_factors(holder, mesh, layer, splits, self.ranks[name], self.dropout)
                parts.append(Target(holder, self.scale(name)))
            if any(isinstance(part, Target) for part in parts):
                layer.product = LoraProduct(layer, parts, current)


def adapter_of(model: Stage) -> Adapter | None:
    """Return the model's adapter, if it has one."""
    conversion = model.placement.frozen.conversion
    return conversion if isinstance(conversion, Adapter) else None


def is_base_the_start(adapter: Adapter | None, *, is_adapter_new: bool) -> bool:
    """Whether a model with its adapter turned off is still the model that its run began from."""
    return adapter is not None and is_adapter_new and not adapter.also_train


def matrices(layer: Module, path: str) -> dict[str, tuple[Split, ...]]:
    """Map the path of each of a layer's logical matrices to the way in which it is divided."""
    sharding = layer.shardings["weight"]
    if not sharding.modules:
        return {path: sharding.parts}
    named = zip(sharding.modules, sharding.parts, strict=True)
    return {f"{parent(path)}.{name}": (part,) for name, part in named}
