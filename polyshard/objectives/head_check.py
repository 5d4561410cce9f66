"""A check that a model's head is one that an objective can use."""

from polyshard.core.errors import InputError
from polyshard.data.row_kinds import Rows
from polyshard.models.spec import Spec
from polyshard.models.traits import traits_of
from polyshard.objectives.built_in import objective_for
from polyshard.objectives.objective import Objective


def check_head(objective: Objective, spec: Spec) -> None:
    """Refuse a model whose predictions are not those that the objective's rows call for."""
    traits, rows = traits_of(spec), objective.rows
    labelled, compared = objective_for(Rows.LABELLED), objective_for(Rows.COMPARISONS)
    model = f"this {spec.model_type}"
    if traits.per_document and not rows.per_document:
        raise InputError(
            f"the objective needs a prediction for each token, and {model} is a classifier, with "
            f'{traits.outputs} output(s) for a whole document; use the objective "{labelled}" or '
            f'"{compared}", or a language model without model.num_labels'
        )
    if rows.per_document and not traits.per_document:
        raise InputError(
            f"the objective needs a prediction for each document, and {model} has one for each "
            "token; use a classifier, such as a run of that objective makes of a decoder"
        )
    if rows is Rows.COMPARISONS and traits.outputs != 1:
        raise InputError(
            f"the objective compares one score for each answer, and {model} has {traits.outputs} "
            f'outputs; start from a language model without model.num_labels, or use "{labelled}"'
        )
    if rows is Rows.PROMPTS:
        traits.check_predicts_next("write its own answers")
    if rows is Rows.PAIRS and not (traits.shifts_labels and traits.has_lm_head):
        raise InputError(
            f"the objective needs the probability of an answer, and {model} does not predict each "
            f'token from those before it, so it would see its targets; use "{compared}" instead'
        )
