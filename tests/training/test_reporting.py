"""How a run's metrics reach a program, a tracker and a trace."""

import json
import os
import socket
import subprocess
import sys
import threading
from importlib.metadata import version
from pathlib import Path

import pytest

import polyshard
from polyshard.training.config import tomllib
from polyshard_conformance.checks import assert_close
from tests import runs
from tests.helpers import QUICK, cli, column

pytestmark = pytest.mark.usefixtures("project")


def lines_of(out):
    return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def test_train_takes_a_file_or_a_dict_and_reports_each_step():
    seen = []
    assert polyshard.train("run.toml", on_step=seen.append) == seen[-1]
    assert seen == lines_of("run")
    assert polyshard.train(Path("run.toml"), seen.append) == seen[7] == seen[-1]  # it has finished
    config = tomllib.loads(runs.CONFIG)
    del config["out"], config["train"]["steps"]
    config["data"]["path"], config["train"]["betas"] = Path("text.txt"), (0.9, 0.95)
    config["train"]["epochs"] = 4
    assert polyshard.train(config)["loss"] == seen[-1]["loss"]
    assert column("runs/gpt2-text", "lr") == column("run", "lr")
    assert "out" not in config


@pytest.mark.slow
@pytest.mark.one_backend
def test_train_starts_ranks_from_any_thread_and_each_is_in_the_trace(backend):
    """A notebook's kernel has no script that ranks could import."""
    config, seen, results = tomllib.loads(runs.CONFIG), [], []
    config |= {"backend": backend, "parallel": {"pp": 2, "layers": [1, 1]}}
    config["train"] |= {"profile": [2, 3]}
    thread = threading.Thread(target=lambda: results.append(polyshard.train(config, seen.append)))
    thread.start()
    thread.join(120)
    assert (seen, results) == (lines_of("run"), seen[-1:])
    assert_close(column("run", "loss"), runs.train("out=alone"))
    events = json.loads(Path("run/trace.json").read_text())["traceEvents"]
    for rank in (0, 1):
        names = {event["name"] for event in events if event["pid"] == rank}
        assert names >= {"forward", "backward", "optimizer", f"transformer.h.{rank} backward"}
        assert {name for name in names if name.startswith("step ")} == {"step 2", "step 3"}


@pytest.mark.slow
def test_an_error_in_on_step_ends_the_ranks():
    config = tomllib.loads(runs.CONFIG) | {"backend": QUICK, "parallel": {"dp": 2}}
    config["train"]["steps"] = 10**6
    with pytest.raises(ZeroDivisionError):
        polyshard.train(config, lambda metrics: 1 / 0)
    assert runs.train("train.steps=2") == runs.train("train.steps=2", "out=other")  # it is unlocked


def test_a_trace_has_its_spans_inside_their_step_and_changes_nothing(backend):
    chosen = f"backend={backend}"
    assert runs.train(chosen, "train.profile=[8, 9]") == runs.train(chosen, "out=plain")
    events = json.loads(Path("run/trace.json").read_text())["traceEvents"]
    (step,) = (event for event in events if event["name"] == "step 8")
    passes = [event for event in events if event["name"] in ("transformer.h.1", "aten::addmm")]
    assert len({event["name"] for event in passes}) == 1 + (backend == "torch")
    assert all(
        step["ts"] <= x["ts"] < x["ts"] + x["dur"] <= step["ts"] + step["dur"] for x in passes
    )


def wandb_history(folder):
    from wandb.proto.wandb_internal_pb2 import Record
    from wandb.sdk.internal.datastore import DataStore

    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        (store := DataStore()).open_for_scan(str(path))
        for data in iter(store.scan_data, None):
            if items := Record.FromString(data).history.item:
                values = {x.key or x.nested_key[0]: json.loads(x.value_json) for x in items}
                yield path.name, values["_step"], values["loss"]


@pytest.fixture
def trackers(monkeypatch, tmp_path):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    variables |= {f"WANDB_{name}_DIR": str(tmp_path / "w") for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())


@pytest.mark.slow
@pytest.mark.usefixtures("trackers")
def test_each_tracker_has_one_run_with_every_step_however_it_was_resumed():
    for leg in ("train.stop_after=3", "--dp=2"):
        done = cli(
            "train", "run.toml", 'train.report_to=["wandb", "mlflow"]', f"backend={QUICK}", leg
        )
        assert done.returncode == 0, done.stderr
        assert len(done.stdout.splitlines()) == 1
    expected = list(enumerate(column("run", "loss"), 1))
    history = list(wandb_history("run"))
    assert [line[1:] for line in history] == expected
    assert len({line[0] for line in history}) == 1

    from mlflow import MlflowClient

    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    (run,) = client.search_runs([client.get_experiment_by_name("polyshard").experiment_id])
    assert [
        (x.step, x.value) for x in client.get_metric_history(run.info.run_id, "loss")
    ] == expected
    assert (run.info.status, run.data.params["train.lr"]) == ("FINISHED", "0.01")


@pytest.mark.slow
@pytest.mark.usefixtures("trackers")
def test_a_tracker_that_fails_does_not_end_the_run(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("text.txt/store").resolve().as_uri())
    monkeypatch.setenv("WANDB_PROJECT", "no/such:name")
    done = cli("train", "run.toml", 'train.report_to=["wandb", "mlflow"]', f"backend={QUICK}")
    assert (done.returncode, len(column("run", "loss"))) == (0, 8), done.stderr
    assert done.stderr.count("the run goes on") == 2


@pytest.mark.slow
@pytest.mark.usefixtures("trackers")
@pytest.mark.long
def test_a_server_that_never_answers_does_not_keep_the_process_alive(monkeypatch):
    script = "from polyshard.training.records import trackers; trackers._PATIENCE = 10\n"
    script += "import polyshard; polyshard.train('run.toml')"
    config = Path("run.toml")
    config.write_text(config.read_text() + 'report_to = ["wandb", "mlflow"]\n')
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for name in ("WANDB_BASE_URL", "MLFLOW_TRACKING_URI"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        done = subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
        )
    assert done.returncode == 0, done.stderr
    assert (len(column("run", "loss")), done.stderr.count("does not answer")) == (8, 2)


@pytest.mark.slow
def test_the_version_is_shown_without_importing_anything_slow():
    script = "import sys, polyshard.cli; assert not {'numpy', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    assert cli("--version").stdout == f"polyshard {version('polyshard')}\n"
