"""What the default precision, "auto", comes to, and how a run keeps it."""

import json
from pathlib import Path

import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.tools.parity.targets import Target
from polyshard.weights.checkpoints.reading import newest_intact
from tests import runs
from tests.helpers import as_if_on_a_gpu, cli_here

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def use_gpu(monkeypatch):
    """After `use_gpu(capability)` the torch backend takes such a GPU's routes, or with None not."""
    from polyshard.backends.torch.backend import TorchBackend

    def use(capability, on_the_cpu=TorchBackend.__init__):
        def start(ops, job, device):
            on_the_cpu(ops, job, "cpu")
            ops.on_gpu, ops.capability, ops.is_fused = True, capability, False
            ops.peak_memory, ops.attention_kernels = lambda: None, tuple
            ops.free_memory = lambda: 1 << 30

        monkeypatch.setattr(TorchBackend, "__init__", start if capability else on_the_cpu)

    return use


def recorded_precision():
    in_folder = json.loads(Path("run/run.json").read_text())["train"]["precision"]
    training = newest_intact(Path("run")).training
    assert training["config"]["train"]["precision"] == in_folder
    return in_folder


@pytest.mark.parametrize(
    ("first", "then", "precision"),
    [((9, 0), None, "bf16"), (None, (9, 0), "fp32"), ((7, 5), (8, 0), "fp32")],
)
def test_a_run_records_its_choice_and_keeps_it_on_another_device(
    use_gpu, capsys, first, then, precision
):
    for step, capability in enumerate([first, then], 1):
        use_gpu(capability)
        assert len(runs.train(f"train.stop_after={step}")) == step
        assert recorded_precision() == precision
        said = capsys.readouterr().err
        assert f", in {precision};" in said
        assert "train.precision was" not in said


def test_a_named_precision_wins_and_is_then_kept(use_gpu):
    use_gpu((9, 0))
    for step, named in enumerate([[], ["train.precision=fp32"], []], 1):
        runs.train(f"train.stop_after={step}", *named)
        assert recorded_precision() == ("bf16" if step == 1 else "fp32")


@pytest.mark.only("paddle")
def test_a_backend_without_the_runs_precision_says_how_to_go_on(backend):
    runs.train("train.stop_after=1", "train.precision=bf16")
    with pytest.raises(InputError, match=r"run has trained in bf16.*add train.precision=fp32"):
        runs.train("train.stop_after=2", f"backend={backend}")
    assert recorded_precision() == "bf16"
    assert len(runs.train("train.stop_after=2", f"backend={backend}", "train.precision=fp32")) == 2


def _auto_precision(mesh, with_bf16):
    ops = mesh.backend
    ops.on_gpu, ops.capability = True, (8, 0) if mesh.rank in with_bf16 else (7, 5)
    try:
        return mesh.auto_precision()
    finally:
        ops.on_gpu, ops.capability = False, (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("with_bf16", "precision"), [([0, 1], "bf16"), ([0], "fp32")])
def test_ranks_on_different_gpus_agree(torch_ranks, with_bf16, precision):
    assert torch_ranks.run("dp=2", _auto_precision, with_bf16) == [precision] * 2


def test_eval_and_generate_follow_the_device_but_load_and_parity_do_not(use_gpu, capsys):
    def output(*words):
        capsys.readouterr()
        cli_here(*words)
        return capsys.readouterr()

    runs.train("train.stop_after=1")
    evaluate, generate = (
        ("eval", "run", "--data=text.txt", "--json"),
        ("generate", "run", "--prompt=a"),
    )
    assert output(*evaluate).out == output(*evaluate, "--precision=fp32").out
    assert "bf16" not in output(*generate, "--max-new-tokens=1").err
    use_gpu((9, 0))
    auto, bf16, fp32 = (
        output(*evaluate, *more).out for more in ([], ["--precision=bf16"], ["--precision=fp32"])
    )
    assert auto == bf16 != fp32
    assert "precision: bf16" in output(*generate, "--max-new-tokens=1").err
    assert polyshard.load("run", as_if_on_a_gpu("torch")).mesh.precision == "fp32"
    assert Target.parse("torch", Path("run.toml"), []).config.train.precision == "fp32"


@pytest.mark.parametrize(("device", "precision"), [("cuda", "bf16"), ("cpu", "fp32")])
def test_the_planner_assumes_the_same(capsys, device, precision):
    cli_here("plan", "run.toml", f"device={device}", "--devices=1", "--memory=1GiB", "--tflops=7")
    assert f"7 TFLOP/s in {precision}" in " ".join(capsys.readouterr().out.split())
