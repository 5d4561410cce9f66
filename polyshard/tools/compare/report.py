"""Putting the findings of a comparison into words."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from polyshard.tools.compare.blame import Blame, Difference, differing_settings
from polyshard.tools.compare.following import Twins
from polyshard.tools.compare.matching import Matching

_MOST_LISTED = 8


@dataclass(frozen=True)
class Report:
    """The result of a comparison. It is true if the modules are equal, and prints as its text."""

    equal: bool
    first: str | None  # the path of the first layer that differs; the model's own is ""
    text: str

    def __str__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        return self.equal


def write_report(matching: Matching, blames: Sequence[Blame]) -> Report:
    found: dict[str, tuple[Blame, Difference]] = {}
    passes = [(blame, blame.forward_differences()) for blame in blames]
    if not passes[0][1] and passes[-1][1] and blames[0].hides_a_difference():
        del passes[0]  # eval mode shows the fault that randomness hides in train mode
    for blame, forward in passes:
        for difference in forward or blame.backward_differences():
            path = difference.theirs if difference.ours is None else difference.ours
            found.setdefault(path or "", (blame, difference))
    first = next(iter(found), None)
    if first is None:
        lines = list(_agreement(matching, blames))
    else:
        blame, difference = found.pop(first)
        mode = "" if blame is passes[0][0] else ", in eval mode only"
        lines = [f"The modules first differ at {_name(first)}{mode}."]
        lines += [textwrap.indent(line, "  ") for line in _details(blame, difference)]
        later = (f"{_name(path)}: {d.text.splitlines()[0]}" for path, (_, d) in found.items())
        lines += _listed("These differ too:", later)
    return Report(
        equal=first is None, first=first, text="\n".join([*lines, *_notes(matching, blames)])
    )


def _agreement(matching: Matching, blames: Sequence[Blame]) -> Iterator[str]:
    blame = blames[0]
    tolerance = blame.tolerance
    errors = (twins.error("output") for each in blames for twins in each.twins.values())
    largest = max((error for error in errors if error <= tolerance), default=0)
    modes = " and ".join("train" if each.passes[0].training else "eval" for each in blames)
    masks = sum(twins.ours.drops and twins.theirs.drops for twins in blame.twins.values())
    yield f"The modules are equal within {tolerance:g}, forward and backward, in {modes} mode."
    yield (
        f"  Compared: {len(blame.twins)} of the reference's {len(blame.passes[0].calls)} layer "
        f"calls and {len(matching.matches)} weight(s), with {masks} shared dropout mask(s)."
    )
    yield f"  The largest error of an output is {largest:.1e}."


def _details(blame: Blame, difference: Difference) -> Iterator[str]:
    matching = blame.matching
    ours, theirs = difference.ours, difference.theirs
    for role, side, path in (
        ("reference", matching.ours, ours),
        ("candidate", matching.theirs, theirs),
    ):
        if path is not None:
            where = f" at {path}" if path else ""
            yield f"{role}: {side.layers[path].type}{where}"
    yield f"{difference.text[0].upper()}{difference.text[1:]}."
    if ours is None or theirs is None:
        return
    settings = differing_settings(matching, ours, theirs)
    if twins := difference.twins:
        if twins.ours.training != twins.theirs.training:
            settings["training"] = str(twins.ours.training), str(twins.theirs.training)
        is_ours, is_theirs = blame.follower.random_sides(twins)
        if is_ours != is_theirs:
            yield f"Only the {'reference' if is_ours else 'candidate'} is random here."
        yield from _unpaired_layers(blame, twins)
    notes = matching.ours.setting_notes | matching.theirs.setting_notes
    for key, (a, b) in settings.items():
        meaning = f", {notes[key]}" if key in notes else ""
        yield f"{key} is {a} in the reference and {b} in the candidate{meaning}."
    for match in matching.matches:
        if matching.ours.weights[match.ours[0]].layer != ours:
            continue
        a_tied, b_tied = (
            [n for n, w in side.weights.items() if w.owner == side.weights[names[0]].owner]
            for side, names in zip(matching.sides, (match.ours, match.theirs), strict=True)
        )
        if len(a_tied) != len(b_tied):
            role, tied = (
                ("reference", a_tied) if len(a_tied) > len(b_tied) else ("candidate", b_tied)
            )
            yield f"Only the {role} ties {' and '.join(tied)}."
        is_raw = not (
            matching.ours.layers[ours].is_stock and matching.theirs.layers[theirs].is_stock
        )
        is_square = len(match.shape) == 2 and match.shape[0] == match.shape[1] > 1
        if is_raw and is_square and not match.is_transposed:
            yield (
                f"The square {match.ours[0]} was copied as it is. If the candidate holds its "
                f"transpose, map it to {match.theirs[0]}.T"
            )


def _unpaired_layers(blame: Blame, twins: Twins) -> Iterator[str]:
    """Describe the weightless layers that only one side calls. The other may use a function."""
    matching = blame.matching
    paired = blame.twins, blame.follower.twins
    for side, role in enumerate(("reference", "candidate")):
        calls = blame.passes[side].children((twins.ours, twins.theirs)[side])
        paths = dict.fromkeys(call.path for call in calls if call.index not in paired[side])
        layers = matching.sides[side].layers
        if lone := [f"{p} ({layers[p].type})" for p in paths if p in matching.weightless[side]]:
            yield f"The {role} calls layers that have no counterpart: {', '.join(lone)}."


def _notes(matching: Matching, blames: Sequence[Blame]) -> Iterator[str]:
    for side, role in enumerate(("reference", "candidate")):
        weights = matching.sides[side].weights
        names = (f"{n} {list(weights[n].values.shape)}" for n in matching.unmatched(side))
        yield from _listed(f"Not matched in the {role} (map them, or ignore them):", names)
    yield from _listed("Matched by order:", (f"{a} = {b}" for a, b in matching.by_order))
    yield from _listed(
        "These draw random numbers that cannot be controlled, so their own code was not compared:",
        _excused_layers(blames),
    )
    yield from _listed(
        "These are of different types, and agree on these inputs:",
        _agreeing_unlike_layers(matching, blames[0]),
    )
    yield from _listed(
        "These return different values, but their callers make up for it:",
        (path for blame in blames for path in blame.absorbed),
    )


def _excused_layers(blames: Sequence[Blame]) -> Iterator[str]:
    """Name the layers whose own code was not compared, because it is random on both sides."""
    excused = [[t.ours.path for t in each.twins.values() if t.is_excused] for each in blames]
    for paths in excused:
        for path in paths:
            is_compared_in_eval = any(path not in later for later in excused[1:])
            yield f"{_name(path)} (except in eval mode)" if is_compared_in_eval else _name(path)


def _agreeing_unlike_layers(matching: Matching, blame: Blame) -> Iterator[str]:
    """Name the layers that agree although their types differ.

    On small inputs, two different activations may be closer than the tolerance.
    """
    for twins in blame.twins.values():
        a, b = matching.ours.layers[twins.ours.path], matching.theirs.layers[twins.theirs.path]
        is_plain = twins.ours.path in matching.weightless[0] and twins.ours.caller is not None
        # A class of the user's that gives the very same values only has another name.
        is_other = a.kind != b.kind and (twins.error("output") > 0 or (a.is_stock and b.is_stock))
        if is_plain and is_other and twins.error("output") <= blame.tolerance:
            yield f"{twins.ours.path}: {a.type} and {b.type}"


def _listed(title: str, items: Iterable[str]) -> list[str]:
    lines = [f"  {item}" for item in dict.fromkeys(items)]
    if len(lines) > _MOST_LISTED + 1 and not title.startswith("Not matched"):
        lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED} more"]
    return [title, *lines] if lines else []


def _name(path: str) -> str:
    return path or "the model's own forward"
