"""The groups that GRPO's later iterations train on again, which a checkpoint must hold too."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from polyshard.core.batch.sample import Sample
from polyshard.core.group import Group


@dataclass(frozen=True)
class KeptGroups:
    """The groups of this replica's latest step. After a resume it has every replica's."""

    key: int | None = None  # a hash of their prompts, and of the settings that they were made with
    groups: dict[int, Sample] = field(default_factory=dict)  # by their places
    metrics: dict[str, float] = field(default_factory=dict)

    def stored(self, replicas: Group) -> dict[str, Any]:
        """Return all replicas' groups in a form that JSON can hold. Every rank calls this."""
        own = json.dumps([asdict(x) for x in self.groups.values()], default=np.ndarray.tolist)
        groups = {x["place"]: x for share in replicas.exchange(own) for x in json.loads(share)}
        return {"key": self.key, "groups": list(groups.values()), "metrics": self.metrics}

    @classmethod
    def read(cls, stored: dict[str, Any]) -> KeptGroups:
        groups = {values["place"]: _sample(values) for values in stored["groups"]}
        return cls(stored["key"], groups, stored["metrics"])


def _sample(values: dict[str, Any]) -> Sample:
    return Sample(
        values["place"],
        np.array(values["input_ids"]),
        np.array(values["position_ids"]),
        tuple(values["lengths"]),
        values["targets"] and np.array(values["targets"]),
        values["source"] and _sample(values["source"]),
        extras={name: np.array(x, np.float32) for name, x in values["extras"].items()},
        document_extras={name: np.array(x) for name, x in values["document_extras"].items()},
        shared=values["shared"],
    )
