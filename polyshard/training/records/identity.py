"""Checks that a config describes the run that its folder holds, and may resume it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polyshard.core.errors import InputError
from polyshard.storage.hub import expand
from polyshard.training.history import OF_COMMAND, other_out
from polyshard.training.run import TOKENS, Run
from polyshard.training.validation import Best

# Their effect shows in `steps` and `warmup_steps`.
_DERIVED = "train.epochs", "train.warmup_ratio"
# The identity compares these, in a way that lets a user's file move.
_IN_IDENTITY = "train.objective", "train.optimizer"
# Like the layout, these change no result, and a run with nothing left to do may be given any.
_HARMLESS = "train.micro_batch_size", "train.recompute", "train.keep_base"


def compare(run: Run, stored: Mapping[str, Any] | None) -> list[str]:
    """Refuse a config that differs from the stored run. Return the data changes that it allows.

    `stored` is the training state of a checkpoint, or run.json.
    """
    out = run.config.out
    now = run.identity
    elsewhere = f"start a new run with {other_out(out)}"
    if not stored:
        raise InputError(f"{out} holds something other than a run; {elsewhere}")
    # Earlier releases kept the origin's digests here, which `Origin` compares.
    before = {key: x for key, x in stored["identity"].items() if not key.endswith("(its weights)")}
    # A later release may give specs more fields, whose defaults change nothing.
    fields = {key.split(".")[1] for key in before if key.startswith("model.")}
    ends = before.get("model.eos_token_id")
    if isinstance(ends, int):
        ends = [ends]
    if set(ends or ()) <= set(run.spec.end_tokens):
        fields.discard("eos_token_id")  # added end tokens matter only if they change the data
    changes = {
        key: f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in {**now, **before}
        if before.get(key) != now.get(key)
        and (not key.startswith("model.") or key.split(".")[1] in fields)
    }
    only_data = all(key.startswith("data.") for key in changes)
    if not changes or (only_data and run.config.data.allow_change):
        return list(changes.values())
    what = ", ".join(list(changes.values())[:6])
    cause = ""
    if f"data.{TOKENS}" in changes and "history" not in stored:  # of release 0.2.0 or earlier
        cause = " (if the files are the same, their tokenisation has been corrected since it began)"
    if f"data.{TOKENS}" in changes and any(expand(x).is_dir() for x in run.config.data.path):
        cause += (
            " (a folder stands for its train split alone; if the run began with all of its splits, "
            "list their files in data.path, in order of name)"
        )
    go_on = "set data.allow_change=true to go on with the new data, " if only_data else ""
    raise InputError(
        f"{out} holds a different run: {what}{cause}; undo that to resume, {go_on}or {elsewhere}"
    )


def changed_settings(run: Run, before: Mapping[str, Any]) -> dict[str, str]:
    """Return, by key, a sentence for each setting that may change and differs from `before`."""
    old = {f"train.{key}": x for key, x in (run.config.train.defaults() | before["train"]).items()}
    now = {f"train.{key}": x for key, x in run.config.train.model_dump().items()}
    if run.adapter and before.get("lora"):
        old["lora.dropout"] = before["lora"]["dropout"]
        now["lora.dropout"] = run.adapter.dropout
    return {
        key: f"{key} was {'unset' if old[key] is None else old[key]}, and is now {value}"
        for key, value in now.items()
        if value != old[key] and key not in (*OF_COMMAND, *_DERIVED, *_IN_IDENTITY)
    }


def check_has_effect(run: Run, stored: Mapping[str, Any]) -> None:
    """Refuse new settings with which no step would be taken. `stored` is a checkpoint's state."""
    config = run.config
    done = stored["step"]
    best = Best(**stored["best"]) if stored.get("best") else None
    if done < run.last_step and not run.is_out_of_patience(best):
        return
    is_finished = done >= config.train.steps or run.is_out_of_patience(best)
    if run.origin and run.origin.successor and is_finished:
        raise run.origin.mismatch(config, run.origin.successor)
    # A later command may have been given other settings, and been killed before it saved.
    changes = _ignored_settings(run, run.history.settings_at(done))
    if not _ignored_settings(run, run.history.entries[-1]["settings"]):
        changes = []
    changes += compare(run, stored)
    if run.validation and stored.get("validation", run.validation.digest) != run.validation.digest:
        changes.append("the validation data has changed")
    if not changes:
        return
    if done >= config.train.steps:
        go_on = f"give train.steps above {done}"
    elif done >= run.last_step:
        go_on = "raise train.stop_after"
    else:
        go_on = "raise train.patience"
    raise InputError(
        f"{config.out} has taken {done} step(s) and would take no more, but "
        f"{'; '.join(changes[:6])}; start a new run with {other_out(config.out)}, or {go_on} to "
        "train this one further"
    )


def _ignored_settings(run: Run, before: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each changed setting that would matter if the run took more steps."""
    return [text for key, text in changed_settings(run, before).items() if key not in _HARMLESS]
