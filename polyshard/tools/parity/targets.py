"""A target, such as "paddle:tp=2,pp=2": a backend or transformers, and how it is to run."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from polyshard.core.errors import InputError, suggest
from polyshard.core.optim.adamw import AdamW
from polyshard.core.optim.muon import Muon
from polyshard.core.registry import discover, find_backend
from polyshard.core.shapes.backend import shape_mesh
from polyshard.objectives.built_in import OBJECTIVES
from polyshard.training.config import ParallelConfig, RunConfig
from polyshard.training.config_file import read_config, refuse_layout
from polyshard.training.model_source import describe, open_source
from polyshard.training.run import arranged

TRANSFORMERS = "transformers"
# Adam divides by a gradient's size. With a smaller eps, rounding in one that is nearly zero moves
# its weight by a whole step, and later steps differ for no fault of any target.
LEAST_EPS = 1e-5
_KEYS = {key: f"parallel.{key}" for key in ParallelConfig.model_fields}
_KEYS |= {key: f"train.{key}" for key in ("micro_batch_size", "precision", "recompute", "compile")}
_KEYS |= {key: key for key in ("device", "attention", "kernels", "python")}
_TRANSFORMERS_HAS = {"objective": tuple(OBJECTIVES), "optimizer": (AdamW.name, Muon.name)}


@dataclass(frozen=True)
class Target:
    name: str
    config: RunConfig
    python: str

    @classmethod
    def parse(cls, text: str, path: Path | None, overrides: Sequence[str]) -> Target:
        """The layout is the target's alone: the config's own [parallel] is set aside."""
        refuse_layout(overrides, "give each target its layout, as in --on torch:tp=2")
        backend, _, listed = text.partition(":")
        pairs = (item.partition("=") for item in re.split(r",(?=\s*\w+=)", listed) if item)
        options = {key.strip(): value for key, _, value in pairs}
        for key in options.keys() - ({"python"} if backend == TRANSFORMERS else _KEYS.keys()):
            fix = "it takes only python=" if backend == TRANSFORMERS else suggest(key, _KEYS)
            raise InputError(f"the target {text!r} has an unknown option {key!r}; {fix}")
        python = os.path.expanduser(options.pop("python", sys.executable))  # noqa: PTH111
        settings = [f"{_KEYS[key]}={value}" for key, value in options.items()]
        if backend == TRANSFORMERS:
            adapters = (name for name, plugin in discover().backends.items() if plugin.huggingface)
            backend, settings = next(adapters), ["device=cpu", "train.precision=fp32"]
        config = read_config(path, [*overrides, "parallel={}", f"backend={backend}", *settings])
        config = config.with_default_precision("fp32")  # bf16's rounding would hide any fault
        train = config.train.model_copy(update={"eps": max(config.train.eps, LEAST_EPS)})
        target = cls(text, config.model_copy(update={"train": train}), python)
        target._check()
        return target

    @property
    def is_transformers(self) -> bool:
        return self.name.partition(":")[0] == TRANSFORMERS

    def _check(self) -> None:
        spec, _, adapter = describe(self.config, open_source(self.config))
        arranged(spec, shape_mesh(self.config.parallel.layout), self.config.parallel)
        if self.python == sys.executable:
            find_backend(self.config.backend).check_trains()
        elif not shutil.which(self.python) or _fails(self.python, "-I", "-c", "import polyshard"):
            raise InputError(f"{self.python} is not a Python with polyshard; install it there")
        if self.is_transformers:
            spec.huggingface_config()
            self._check_transformers(needs_peft=adapter is not None)

    def _check_transformers(self, needs_peft: bool) -> None:
        for key, known in _TRANSFORMERS_HAS.items():
            if (name := getattr(self.config.train, key)) not in known:
                raise InputError(
                    f"train.{key} is {name!r}, and the target transformers has only "
                    f"{' and '.join(known)}; compare backends or layouts instead, as in "
                    "--on torch --on torch:tp=2"
                )
        for package in ["transformers", *["peft"] * needs_peft]:
            if self.python == sys.executable:
                is_missing = find_spec(package) is None
            else:
                is_missing = _fails(self.python, "-I", "-c", f"import {package}")
            if is_missing:
                raise InputError(
                    f"the target transformers needs {package} for this run; run: "
                    f"{self.python} -m pip install {package}"
                )


def _fails(*command: str) -> bool:
    return subprocess.run(command, capture_output=True, timeout=120).returncode != 0
