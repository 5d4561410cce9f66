from typing import Annotated

from typer import Argument, Exit, Option

from polyshard.core.errors import InputError


def compare(
    reference: Annotated[
        str, Argument(help="FILE.py:FUNCTION, which returns a module and then its NumPy inputs.")
    ],
    candidate: Annotated[str, Argument(help="FILE.py:FUNCTION, which returns a module.")],
    pairs: Annotated[
        list[str] | None,
        Option("--map", help="A layer or weight of the reference and the candidate's: fc=linear."),
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(help="A layer or weight that needs no counterpart.")
    ] = None,
    tolerance: Annotated[float, Option(help="The largest relative difference of a tensor.")] = 1e-4,
) -> None:
    """Compare a module of your own with its port, and name the first layer that differs."""
    from polyshard.console import plain
    from polyshard.tools.compare.builders import compare_builders
    from polyshard.tools.compare.comparison import Options

    mapping: dict[str, str] = {}
    for pair in pairs or ():
        ours, is_pair, theirs = pair.partition("=")
        if not is_pair or ours in mapping:
            raise InputError(f"--map is {pair!r}; map each name once, as in --map fc=linear")
        mapping[ours] = theirs
    report = compare_builders(reference, candidate, Options(mapping, ignore or [], tolerance))
    print(plain(str(report)))
    raise Exit(0 if report.equal else 1)
