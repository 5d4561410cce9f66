"""The manual's samples run, its commands parse, and its links and config keys are all there."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import polyshard.plugins
from polyshard.cli import app
from polyshard.cli.options import config_words
from polyshard.core.errors import InputError
from polyshard.data.config import DataConfig
from polyshard.lora.config import LoraConfig
from polyshard.tools.parity.targets import Target
from polyshard.training.config import ParallelConfig, TrainConfig
from polyshard.training.config_file import read_config
from polyshard.training.model_source import describe, open_source
from polyshard_conformance.fixtures import BACKENDS
from tests.helpers import cli

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]
SECTIONS = {
    "data": DataConfig,
    "lora": LoraConfig,
    "parallel": ParallelConfig,
    "train": TrainConfig,
}
KEYS = {name: set(section.model_fields) for name, section in SECTIONS.items()}
KEYS["train"].update(TrainConfig.built_in_settings())


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
def test_python_samples(tmp_path):
    (tmp_path / "script.py").write_text(*samples(ROOT / "README.md", "python"))
    done = cli("launch", "--nproc=2", "script.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    pages = ["".join(samples(page, "python")) for page in PAGES if page.parent != ROOT]
    script = f"for page in {pages!r}: exec(page, {{}})"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=240)


def check_command(name, *arguments):
    """The parser takes any `key=value`, so the config that the words make is read too."""
    given = typer.main.get_command(app).commands[name].make_context(name, list(arguments)).params
    if "words" not in given:
        return
    file, overrides = config_words(list(given["words"] or ()))
    if file and file.is_relative_to("runs"):  # a run folder, which an earlier command would write
        file = ROOT / "examples/tiny-llama.toml"
    config = read_config(file, overrides, needs_data=name != "plan")
    # A stored model would have to be downloaded, and the example's plugin installed.
    if "from" not in config.model and config.model["type"] != "side-by-side":
        describe(config, open_source(config))
        for target in given.get("on", ()):
            if target.partition(":")[0] in ("transformers", *BACKENDS):
                Target.parse(target, file, overrides)


@pytest.mark.parametrize(
    "words",
    [
        "train train.stepz=1",
        "train model.hidden=8",
        "plan --devices=2 x=1",
        "parity --on=torch:x=2",
    ],
)
def test_a_command_with_an_unknown_key_is_noticed(words):
    name, *arguments = words.split()
    with pytest.raises(InputError, match=r"unknown (key|option)"):
        check_command(name, str(ROOT / "examples/tiny-llama.toml"), *arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_configs_and_links(page, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    for line in "".join(samples(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if "polyshard" in words[:-1]:  # it may come after a launcher, such as torchrun or srun
            check_command(*words[words.index("polyshard") + 1 :])
        files = [word.partition(":")[0] for word in words if word.startswith("examples/")]
        assert all((ROOT / name).exists() for name in files)
    for name in re.findall(r"`([\w/]+/\w+\.py)`", page.read_text()):
        assert (ROOT / name).exists() or (ROOT / "polyshard" / name).exists(), name
    for text in samples(page, "toml"):
        (tmp_path / "run.toml").write_text(text)
        read_config(tmp_path / "run.toml")
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        if name.startswith("https://"):
            continue
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", title.replace(" ", "-")) for title in titles]


def test_the_readme_lists_every_page():
    contents = (ROOT / "README.md").read_text().partition("\n## Manual\n")[2]
    names = [str(page.relative_to(ROOT)) for page in PAGES if page.parent != ROOT]
    assert [name for name in names if f"]({name})" not in contents] == []


def test_every_config_key_is_documented():
    text = (ROOT / "docs/config.md").read_text()
    keys = [key for section in KEYS.values() for key in section]
    assert [key for key in keys if f"`{key}`" not in text] == []


def test_every_config_key_in_the_prose_exists():
    text = "".join(page.read_text() for page in PAGES)
    named = re.findall(rf"`({'|'.join(SECTIONS)})\.(\w+)", text)
    assert named
    assert [(name, key) for name, key in named if key not in KEYS[name]] == []


def test_every_name_for_plugins_is_documented():
    text = "".join(page.read_text() for page in ROOT.glob("docs/adding-*.md"))
    names = polyshard.plugins.__all__
    assert [name for name in names if not re.search(rf"`@?{name}\b", text)] == []
