"""The fields of DeepSeek-V3's router, which other families have adopted."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from polyshard.core.errors import InputError
from polyshard.core.experts.router import Routing
from polyshard.models.moe import SparseSpec


class GroupedRoutingSpec(SparseSpec):
    """An MoE with sigmoid scores and a selection bias, which chooses from its best groups.

    The defaults are DeepSeek-V3's.
    """

    aliases = SparseSpec.aliases | {"num_local_experts": "n_routed_experts"}

    n_routed_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 2048
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 2.5

    @property
    def routing(self) -> Routing:
        return Routing(
            self.n_routed_experts,
            self.num_experts_per_tok,
            sigmoid=True,
            least_sum=1e-20 if self.norm_topk_prob else None,
            gain=self.routed_scaling_factor,
            groups=self.n_group,
            best_groups=self.topk_group,
            bias=("e_score_correction_bias", (self.n_routed_experts,)),
        )

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size

    @classmethod
    def completed(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        count, groups, best = (
            values.get(key, cls.model_fields[key].default)
            for key in ("n_routed_experts", "n_group", "topk_group")
        )
        is_typed = all(isinstance(n, int) and n > 0 for n in (count, groups, best))
        if is_typed and (count % groups or best > groups or (best < groups == count)):
            raise InputError(
                f"n_group is {groups} and topk_group {best}, for {count} experts; the groups must "
                "be equal, of 2 or more, and at least topk_group in number, as with both set to 1"
            )
        return super().completed(values)
