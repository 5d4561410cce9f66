import json
from typing import Annotated

from typer import Exit, Option

from polyshard.cli import options


def parity(
    on: Annotated[
        list[str],
        Option(help="A target, such as torch, paddle:tp=2,pp=2 or transformers. Give two or more."),
    ],
    words: options.Config = None,
    steps: Annotated[int, Option(help="Training steps to compare.")] = 3,
    tolerance: Annotated[float, Option(help="The largest relative difference of a tensor.")] = 1e-4,
    as_json: Annotated[bool, Option("--json", help="Print every difference as JSON.")] = False,
) -> None:
    """Run one config on several backends and layouts, and compare each with the first."""
    from polyshard.console import plain, stdout
    from polyshard.tools.parity.comparison import compare

    comparison = compare(*options.config_words(words), on, steps, tolerance)
    if as_json:
        print(json.dumps(comparison.as_json()))
    else:
        stdout.width = max(stdout.width, 120)  # or names and exponents would be cut off
        stdout.print(*comparison.tables())
        print(plain(comparison.verdict()))
    raise Exit(1 if comparison.firsts else 0)
