"""Choosing an attention kernel by what it can do."""

from __future__ import annotations

import logging
from typing import Any

from polyshard.core.attention.blockwise import Blockwise
from polyshard.core.attention.call import Call
from polyshard.core.attention.kernel import Kernel, Needs
from polyshard.core.backend import Backend, Tensor
from polyshard.core.errors import InputError, suggest

logger = logging.getLogger("polyshard")


class Attend:
    """Attention by the backend's first kernel that can serve each call, or by the `forced` one."""

    def __init__(self, ops: Backend, forced: str = "auto") -> None:
        self.ops, self.forced = ops, forced
        self.kernels = {k.name: k for k in (*ops.attention_kernels(), Blockwise(ops))}
        self.chosen: dict[Needs, Kernel] = {}
        if forced != "auto" and forced not in self.kernels:
            choices = suggest(str(forced), ["auto", *self.kernels])
            raise InputError(f"{ops.name} has no attention kernel {forced!r}; {choices}")

        # A plain function, since a tracing compiler runs only those outside its trace. It compiles
        # anew when an argument changes, so the settings are among them.
        def name_for(forced: str, is_plain: bool, *features: Any) -> str:
            if (needs := Needs(*features)) not in self.chosen:
                self._choose(needs)
            return self.chosen[needs].name

        self._name_for = name_for

    def __call__(self, call: Call) -> Tensor:
        ops, needs = self.ops, Needs.of(self.ops, call)
        return self.kernels[ops.constant(self._name_for, self.forced, ops.is_plain, *needs)](call)

    def _choose(self, needs: Needs) -> None:
        refusals = {name: kernel.refusal(needs) for name, kernel in self.kernels.items()}
        able = [name for name, reason in refusals.items() if reason is None]
        name = able[0] if self.forced == "auto" else self.forced
        if name not in able:
            raise InputError(
                f"attention is {name!r}, which {refusals[name]}; use 'auto' or {able[0]!r}"
            )
        is_real = self.ops.name != "shapes"
        if is_real and self.kernels[name] not in self.chosen.values():
            before = list(refusals)[: list(refusals).index(name)] if self.forced == "auto" else []
            why = "; ".join(f"{other} {refusals[other]}" for other in before)
            logger.info("attention: %s%s", name, f" ({why})" if why else "")
        self.chosen[needs] = self.kernels[name]
