"""The objectives that come with Polyshard."""

from polyshard.data.row_kinds import Rows
from polyshard.models.spec import Spec
from polyshard.models.traits import traits_of
from polyshard.objectives.classify import Classify
from polyshard.objectives.distill import Distill
from polyshard.objectives.dpo import DPO, VARIANTS
from polyshard.objectives.grpo import GRPO
from polyshard.objectives.next_token import NextToken
from polyshard.objectives.objective import Objective
from polyshard.objectives.reward import Reward

OBJECTIVES: dict[str, type[Objective]] = {
    kind.name: kind for kind in (NextToken, DPO, Reward, Classify, Distill, GRPO)
}
DEFAULT_OBJECTIVE = NextToken.name

# The runs of release 0.2.0 have these on record whatever their objective, so they are no mistake.
RECORDED_BY_EVERY_RUN = {"dpo_beta": 0.1, "label_smoothing": 0.0}
# Likewise, a stored digest of what a validation loss was measured with covers this setting.
MEASURED_BY_EVERY_RUN = {"beta": 0.1}


def objective_for(rows: Rows) -> str:
    """Return the name of the usual objective for a kind of rows."""
    return next(name for name, kind in OBJECTIVES.items() if kind.rows is rows)


def setting_for_prompts(objective: Objective) -> str:
    """Return the override with which a run of `objective` would train on bare prompts."""
    if isinstance(objective, Distill):
        return "train.on_policy=1"
    return f'train.objective="{objective_for(Rows.PROMPTS)}"'


def default_objective(spec: Spec) -> str:
    """Return the name of the objective whose loss is that of the model's own head."""
    return objective_for(Rows.LABELLED) if traits_of(spec).per_document else DEFAULT_OBJECTIVE


def stand_in_for(objective: Objective) -> Objective:
    """Return the built-in objective that `objective` extends, or else the one for its rows.

    It has the same values for its settings. It serves where a user's code cannot run: in the
    planner, which has no values and no framework, and in evaluating a stored run.
    """
    if type(objective) in VARIANTS.values():
        return objective
    parents = [kind for kind in OBJECTIVES.values() if isinstance(objective, kind)]
    if not parents:
        return OBJECTIVES[objective_for(objective.rows)]()
    kind = parents[0]
    return kind(**{name: getattr(objective, name) for name in vars(kind())})
