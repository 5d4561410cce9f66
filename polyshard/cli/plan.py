import json
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from polyshard.cli import options
from polyshard.core.errors import InputError


def plan(
    devices: Annotated[int, Option(help="The number of devices, over all hosts.")],
    memory: Annotated[str | None, Option(help="One device's memory, such as 80GiB.")] = None,
    words: options.Config = None,
    per_host: Annotated[int, Option(help="Devices in one host.")] = 8,
    as_json: Annotated[bool, Option("--json", help='{"layouts": [...]}, best first.')] = False,
    gpu: Annotated[str | None, Option(help="A preset of memory and speeds, such as h100.")] = None,
    tflops: Annotated[float | None, Option(help="Peak TFLOP/s at train.precision.")] = None,
    memory_bandwidth: Annotated[float | None, Option(help="GB/s of one device.")] = None,
    intra_host: Annotated[float | None, Option(help="GB/s from a device within its host.")] = None,
    inter_host: Annotated[float | None, Option(help="GB/s from a device to other hosts.")] = None,
    margin: Annotated[float, Option(help="The share of the memory to leave free.")] = 0.1,
) -> None:
    """List the layouts that fit, fastest first. Needs no framework and no weights."""
    from polyshard.console import plain, stdout
    from polyshard.settings import byte_size
    from polyshard.tools.planner import report
    from polyshard.tools.planner.costs import planned_precision
    from polyshard.tools.planner.hardware import find_hardware
    from polyshard.tools.planner.search import Planner
    from polyshard.training.config_file import read_config, refuse_layout

    if min(devices, per_host) < 1:
        raise InputError(f"--devices is {devices} and --per-host {per_host}; use 1 or more")
    if not 0 <= margin < 1:
        raise InputError(f"--margin is {margin:g}; give a share from 0 to below 1, such as 0.1")
    speeds = {
        "tflops": tflops,
        "memory_bandwidth": memory_bandwidth,
        "intra_host": intra_host,
        "inter_host": inter_host,
    }
    given: dict[str, Any] = {name: speed for name, speed in speeds.items() if speed is not None}
    for name, speed in given.items():
        if not 1e-6 <= speed <= 1e9:
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{flag} is {speed:g}; give a speed from 1e-6 to 1e9")
    file, overrides = options.config_words(words)
    refuse_layout(overrides, "leave the layout to the planner")
    config = read_config(file, overrides, needs_data=False)
    hardware = find_hardware(gpu, config.device)
    if memory is not None:
        size = byte_size("--memory", memory)
    elif gpu and hardware.memory:
        size = hardware.memory
    else:
        raise InputError("give a device's memory, as with --memory 80GiB, or its --gpu")
    if tflops and planned_precision(config.train, on_gpu=config.device != "cpu") == "fp32":
        given["tflops_fp32"] = given.pop("tflops")
    planner = Planner(config, replace(hardware, per_host=per_host, **given), margin)
    layouts = planner.best(devices, size)
    overridden = list(config.parallel.layout.shown)
    if as_json:
        found = [report.as_json(layout, overridden) for layout in layouts]
        print(json.dumps({"layouts": found, "assumptions": report.assumptions(planner, size)}))
        return
    best = layouts[0]
    stdout.print(report.table(layouts), crop=False)
    stdout.print(plain(f"\n{report.in_words(planner, size)}\n"))
    for stage, blocks in enumerate(report.stages(best)):
        print(f"stage {stage} on pp {stage % best.parallel.pp}: {blocks}")
    print(f"\n{report.drawing(best)}\n\n{report.flags(best, overridden)}")
