"""The classifier that a PEFT folder of the task type SEQ_CLS makes of its base."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polyshard.core.errors import InputError
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models import Spec
from polyshard.models.build import build_empty
from polyshard.models.spelling.labels import label_fields, spelled_labels
from polyshard.weights.peft.views import WEIGHTS, View

SEQ_CLS = "SEQ_CLS"
# PEFT's config cannot record a classifier's labels or its pad id. An export has them in this file,
# as keywords for `from_pretrained`.
CLASSIFIER = "classifier.json"


def classifier_settings(spec: Spec, base: Spec) -> dict[str, Any]:
    """Return the content of `CLASSIFIER`, for an adapter that makes `spec` of `base`."""
    settings = {"num_labels": spec.num_labels, "pad_token_id": spec.pad_token_id}
    if base.num_labels not in (None, spec.num_labels):
        settings["ignore_mismatched_sizes"] = True
    return spelled_labels(spec) | settings


def as_classifier(base: Spec, whole: Mapping[str, View], settings: Mapping[str, Any]) -> Spec:
    """Return `base` with the head that is among the file's `whole` weights.

    `settings` is the content of any `CLASSIFIER`. Errors continue a sentence that begins with the
    adapter's name.
    """
    fields = base.model_dump()
    head = next((whole[name] for name in _with_row_per_label(base) if name in whole), None)
    if head and head.header.shape:
        count = head.header.shape[0]
    elif base.num_labels:
        count = base.num_labels
    else:
        raise InputError(
            f"has the task_type {SEQ_CLS}, and neither its {WEIGHTS} nor its base has a "
            "classifier's head; save it again with the head among its modules_to_save"
        )
    if settings or count != base.num_labels:
        fields |= {"id2label": None, "problem_type": None}
    try:
        fields |= label_fields({**settings, "num_labels": count})
        return base.parse(
            fields | {"pad_token_id": settings.get("pad_token_id", base.pad_token_id)}
        )
    except InputError as error:
        raise InputError(f"has a {CLASSIFIER} in which {error}") from None


def _with_row_per_label(base: Spec) -> list[str]:
    """Return the tensors of a classifier of that family whose rows are its labels."""
    one_label = {"num_labels": 1, "id2label": None, "problem_type": None}
    try:
        model = build_empty(base.parse(base.model_dump() | one_label), shape_mesh())
    except InputError as error:
        raise InputError(f"has the task_type {SEQ_CLS}, and {error}") from None
    return [p.name for p in model.declared(model.blocks[-1:]) if p.shape[0] == 1]
