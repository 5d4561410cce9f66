"""Turning the keywords of `Trainer` into a [train] section."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polyshard.core.errors import InputError
from polyshard.lora.adapter import adapter_of
from polyshard.models.interface.model import Model
from polyshard.objectives.built_in import default_objective
from polyshard.training.config import TrainConfig
from polyshard.training.trl_keys import ADVICE
from polyshard.users_code import as_recorded

_ENDLESS = 2**62  # the number of steps of a loop that has not said how many it takes
# Each entry is some keys that only the command can honour, and what a loop does instead.
_OF_COMMAND = {
    "batch_size": "a step takes the rows that you give it",
    "epochs": "give steps, if the learning rate is to decay",
    "save_every keep keep_base": "call trainer.save when you like",
    "stop_after eval_every patience": "validate and stop in your loop",
    "tensorboard report_to": "log the dict that trainer.step returns",
    "profile": "use your framework's profiler",
}
_INSTEAD = {key: instead for keys, instead in _OF_COMMAND.items() for key in keys.split()}
# A checkpoint does not hand these on. They shape the trainer, or describe how one job computes.
_NOT_INHERITED = {"objective", "optimizer", "freeze", "precision", "recompute", "compile"}
_NOT_INHERITED |= {"micro_batch_size", "warmup_ratio"}  # `warmup_steps` has the ratio's result


def read(model: Model, keys: Mapping[str, Any]) -> TrainConfig:
    """Return the section that `keys` give, with the defaults that the command has for `model`."""
    for key in keys:
        if key in _INSTEAD:
            raise InputError(
                f"{key} is a key of `polyshard train`, and has no effect on a Trainer; leave it "
                f"out, and {_INSTEAD[key]}"
            )
    keys = {key: list(x) if isinstance(x, tuple) else x for key, x in keys.items()}
    keys.setdefault("objective", default_objective(model.spec))
    _refuse_trl_keys(keys)
    if "steps" not in keys:
        for key, needless in (("lr_schedule", "constant"), ("warmup_ratio", None), ("min_lr", 0)):
            if keys.get(key, needless) != needless:
                raise InputError(
                    f"{key} is {keys[key]!r}, which needs the number of steps; give steps too"
                )
        keys |= {"steps": _ENDLESS, "lr_schedule": "constant"}
    choices = {key: x for key, x in keys.items() if key != "min_lr"}  # which depends on the lr
    objective = TrainConfig.parse(choices, "train").make_objective()
    defaults = objective.run_defaults(
        is_pretrained=model.base is not None, has_adapter=adapter_of(model) is not None
    )
    defaults = {key: x for key, x in defaults.items() if key not in _INSTEAD}
    return TrainConfig.parse(defaults | keys, "train").for_samples(0)


def recorded(config: TrainConfig) -> dict[str, Any]:
    """Return the settings for a checkpoint."""
    settings = {key: x for key, x in config.model_dump().items() if key not in _INSTEAD}
    if config.steps == _ENDLESS:
        del settings["steps"]
    return settings


def inherited(
    config: TrainConfig, given: Mapping[str, Any], stored: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `given` keys, with a checkpoint's value for each setting that they leave out."""
    dropped = {*_NOT_INHERITED, *_INSTEAD}
    if "warmup_ratio" in given:
        dropped.add("warmup_steps")
    if given.get("lr_schedule") == "constant":
        dropped |= {"min_lr", "steps"}
    if "steps" in given and "steps" not in stored:  # it was constant only for want of steps
        dropped.add("lr_schedule")
    known = config.model_dump().keys() - dropped
    kept = {key: x for key, x in stored.items() if key in known and key not in given}
    return as_recorded(kept, _refusal) | dict(given)


def _refusal(functions: Mapping[str, list[str]]) -> str:
    keywords = ", ".join(f"{key}={names!r}" for key, names in functions.items())
    return (
        f"the checkpoint has code in {' and '.join(functions)}, and cannot have code imported; "
        f"give that to the Trainer, as with {keywords}"
    )


def _refuse_trl_keys(keys: Mapping[str, Any]) -> None:
    known = {*TrainConfig.known_keys(keys), *TrainConfig.built_in_settings()}
    for key in sorted(keys.keys() - known):
        if key == "seed":
            raise InputError("a Trainer takes the model's seed; give seed to load or build")
        if key in ("zero", "sequence"):
            raise InputError(f"{key} belongs to the mesh; give it to polyshard.init")
        # The advice on other keys is about the command's sections, data or run folder.
        advice = ADVICE.get(key, "")
        if "use train." in advice or advice.endswith("leave it out"):
            raise InputError(f"unknown key {key!r}; {ADVICE[key].replace('train.', '')}")
