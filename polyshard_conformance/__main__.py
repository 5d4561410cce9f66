import os
import sys
from pathlib import Path

import pytest

from polyshard.core.errors import InputError
from polyshard.core.registry import find_backend


def main(name="", *options):
    try:
        plugin = find_backend(name)
    except InputError as error:
        sys.exit(f"usage: python -m polyshard_conformance BACKEND [pytest's options]\n{error}")
    os.environ["POLYSHARD_BACKENDS"] = name
    here = Path(__file__).parent
    chosen = [] if plugin.trains else ["-m", "not trains and not slow"]
    isolated = ["-c", os.devnull, f"--rootdir={here.parent}", "-p", "no:cacheprovider"]
    sys.exit(pytest.main([str(here), "-p", f"{here.name}.fixtures", *isolated, *chosen, *options]))


main(*sys.argv[1:])
