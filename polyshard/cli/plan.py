import json
from typing import Annotated

from typer import Option

from polyshard.cli import options
from polyshard.core.errors import InputError


def plan(
    devices: Annotated[int, Option(help="How many there are, over all hosts.")],
    memory: Annotated[str, Option(help="Of one device, such as 80GiB.")],
    words: options.Config = None,
    per_host: Annotated[int, Option(help="Devices in one host.")] = 8,
    as_json: Annotated[bool, Option("--json", help='{"layouts": [...]}, best first.')] = False,
) -> None:
    """List the layouts that fit, best first. Needs no framework, and reads no weights or data."""
    from polyshard.console import stdout
    from polyshard.tools.planner import report
    from polyshard.tools.planner.search import Planner
    from polyshard.training.config import read_config, refuse_layout

    if min(devices, per_host) < 1:
        raise InputError(f"--devices is {devices} and --per-host {per_host}; use 1 or more")
    size = options.size("--memory", memory)
    file, overrides = options.config_words(words)
    refuse_layout(overrides, "leave the layout to the planner")
    config = read_config(file, overrides, needs_data=False)
    layouts = Planner(config, per_host).best(devices, size)
    if as_json:
        print(json.dumps({"layouts": [report.as_json(layout) for layout in layouts]}))
        return
    best = layouts[0]
    stdout.print(report.table(layouts))
    for stage, blocks in enumerate(report.stages(best)):
        print(f"stage {stage} on pp {stage % best.parallel.pp}: {blocks}")
    print(f"\n{report.drawing(best)}\n\n{report.flags(best)}")
