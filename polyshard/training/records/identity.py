"""Whether a config describes the run that its folder holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polyshard.core.errors import InputError
from polyshard.training.run import TOKENS, Run


def compare(run: Run, stored: Mapping[str, Any] | None) -> list[str]:
    """Refuse any change but those to the data that the config allows, which are returned.

    `stored` is the training state of a checkpoint, or run.json.
    """
    out, now = run.config.out, run.identity
    elsewhere = f"start a new run with out={out.rstrip('/')}-2"
    if not stored:
        raise InputError(f"{out} holds something other than a run; {elsewhere}")
    before = stored["identity"]
    # A later release may give specs more fields, whose defaults change nothing.
    fields = {key.split(".")[1] for key in before if key.startswith("model.")}
    ends = before.get("model.eos_token_id")
    if set([ends] if isinstance(ends, int) else ends or ()) <= set(run.spec.end_tokens):
        fields.discard("eos_token_id")  # more of them matter only if they change the data
    changes = {
        key: f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in {**now, **before}
        if before.get(key) != now.get(key)
        and (not key.startswith("model.") or key.split(".")[1] in fields or "(" in key)
    }
    only_data = all(key.startswith("data.") for key in changes)
    if not changes or (only_data and run.config.data.allow_change):
        return list(changes.values())
    what, cause = ", ".join(list(changes.values())[:6]), ""
    is_older = "allow_change" not in stored.get("config", stored)["data"]
    if is_older and f"data.{TOKENS}" in changes:
        cause = " (if the files are the same, their tokenisation has been corrected since it began)"
    go_on = "set data.allow_change=true to go on with the new data, " * only_data
    raise InputError(
        f"{out} holds a different run: {what}{cause}; undo that to resume, {go_on}or {elsewhere}"
    )


def compare_validation(run: Run, stored: Mapping[str, Any]) -> str | None:
    """A warning if the validation data is not the checkpoint's. It does not affect training."""
    if run.validation is None:
        return None
    if "validation" not in stored and stored["config"]["data"].get("validation"):
        return "an earlier release tokenised the validation data, so val_loss may jump here"
    if stored.get("validation") not in (None, run.validation.digest):
        return "the validation data has changed, so val_loss cannot be compared with earlier steps'"
    return None
