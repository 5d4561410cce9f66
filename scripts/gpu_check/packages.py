"""The packages that `make gpu` needs, and those that it borrows from the gathered folder."""

from __future__ import annotations

import ast
import os
import platform
import re
import sys
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from gpu_check import ROOT

# These are import names. The machine must bring its `OWN` packages, which are large or come with a
# large one. The `SMALL` ones can be gathered.
OWN = ("torch", "transformers", "numpy", "safetensors", "huggingface_hub", "filelock", "jinja2")
SMALL = (
    "pytest",
    "hypothesis",
    "cloudpickle",
    "pydantic",
    "pydantic_core",
    "ml_dtypes",
    "pluggy",
    "rich",
    "typer",
    "xopen",
)
UNUSED = ("protobuf", "sentencepiece")  # only a tokenizer.model needs them
WITH_OWN = ("packaging", "regex")  # which transformers brings


def small_requirements() -> list[str]:
    """Return the requirements to gather, from the project and its `conformance` extra."""
    text = (ROOT / "pyproject.toml").read_text()
    found = []
    for key in ("dependencies", "conformance"):  # Python 3.10 has no TOML parser
        match = re.search(rf"^{key} = (\[.*?\])$", text, re.MULTILINE | re.DOTALL)
        assert match, f"pyproject.toml has no list named {key}"
        found += ast.literal_eval(match[1])
    left_out = OWN + UNUSED + WITH_OWN
    return [x for x in found if re.split(r"[^\w.-]", x)[0].replace("-", "_") not in left_out]


def without(site: Path, paths: list[str]) -> list[str]:
    """Return a search path without `site`, which would hide the machine's own packages."""
    return [path for path in paths if path and Path(path).resolve() != site.resolve()]


def borrow(site: Path, links: Path, paths: list[str]) -> list[str]:
    """Link into `links` each package of `site` that `paths` lack or have in a wrong version.

    Return their names and versions. A package built for another Python is passed over.
    """
    links.mkdir()
    if not find_spec("packaging"):  # then transformers is missing too, which `lack` reports
        return []
    from packaging.requirements import Requirement
    from packaging.tags import parse_tag, sys_tags

    paths = without(site, paths)
    supported = set(sys_tags())
    borrowed: dict[str, str] = {}

    def find(wanted: Requirement, where: list[str]) -> metadata.Distribution | None:
        found = next(iter(metadata.distributions(name=wanted.name, path=where)), None)
        if found and wanted.specifier.contains(found.version, prereleases=True):
            return found
        return None

    def runs_here(package: metadata.Distribution) -> bool:
        tags = re.findall(r"^Tag: (\S+)", package.read_text("WHEEL") or "", re.MULTILINE)
        return any(parse_tag(tag) & supported for tag in tags)

    def lend(text: str) -> bool:
        """Meet one requirement. A package is linked only if its own requirements can be met."""
        wanted = Requirement(text)
        if (wanted.marker and not wanted.marker.evaluate({"extra": ""})) or find(wanted, paths):
            return True
        package = find(wanted, [str(site)])
        if not package or not runs_here(package):
            return False
        if package.name in borrowed:
            return True
        # Compiled parts first, so that nothing is borrowed for a package that cannot run.
        needs = sorted(package.requires or [], key=lambda need: "==" not in need.split(";")[0])
        if not all(map(lend, needs)):
            return False
        borrowed[package.name] = package.version
        for top in {file.parts[0] for file in package.files or []} - {"..", "bin", "__pycache__"}:
            if not (links / top).is_symlink():
                (links / top).symlink_to(site / top)
        return True

    for text in small_requirements():
        lend(text)
    return [f"{name} {version}" for name, version in sorted(borrowed.items())]


def lack(site: Path, links: Path) -> str | None:
    """Return a message that says what is still missing and how to get it, or None if nothing is."""
    paths = [str(links), *without(site, sys.path)]

    def is_found(name: str) -> bool:
        if PathFinder.find_spec(name, paths):
            return True
        spec = find_spec(name)  # an editable installation has a finder of its own
        return spec is not None and site.resolve() not in Path(spec.origin or "").resolve().parents

    if missing := [name for name in OWN if not is_found(name)]:
        return (
            f"{sys.executable} lacks {', '.join(missing)}; set PYTHON to an interpreter that has "
            "torch and transformers, or run `make setup`"
        )
    missing = [name for name in SMALL if not is_found(name)]
    if not missing:
        return None
    command = "make gpu-packages TARGET_PYTHON={}.{}".format(*sys.version_info)
    if platform.machine() != "x86_64":
        command += f" TARGET_PLATFORM={platform.machine()}-manylinux_2_28"
    folder = os.path.relpath(site, ROOT)
    why = f", and {folder} has no build for this Python and platform" if site.exists() else ""
    return (
        f"{sys.executable} lacks {', '.join(missing)}{why}; run `{command}` on a machine that "
        f"has a network, and bring {folder} here with the checkout"
    )
