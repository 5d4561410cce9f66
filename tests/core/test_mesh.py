import socket
import subprocess
import sys
from dataclasses import replace

import pytest

import polyshard
from polyshard.core import registry
from polyshard.core.errors import InputError
from polyshard.core.job import Job, cores
from polyshard.core.machine.devices import choose_gpu
from polyshard.core.parallel.layout import Layout
from polyshard.core.parallel.mesh import join
from polyshard.core.shapes.backend import shape_mesh


def test_tensor_parallel_ranks_are_neighbours():
    mesh = shape_mesh(Layout(tp=2, pp=3, dp=2), rank=7)
    assert (mesh.tp.ranks, mesh.dp.ranks, mesh.pp.ranks) == ((6, 7), (5, 7), (3, 7, 11))
    assert (mesh.tp.rank, mesh.dp.rank, mesh.pp.rank) == (1, 1, 1)
    assert mesh.layout.rank_at(pp=1, dp=1, tp=1) == 7


def test_a_group_may_span_axes_and_a_mesh_does_not_change():
    mesh = shape_mesh(Layout(tp=2, pp=3, dp=2), rank=7)
    assert mesh.group("dp", "tp").ranks == (4, 5, 6, 7)
    assert mesh.group("pp", positions=(0, 1)).ranks == (3, 7)
    assert mesh.batch_group is mesh.replica_group is replace(mesh, precision="bf16").dp
    with pytest.raises(AttributeError):
        mesh.precision = "bf16"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "pytorch"}, "unknown backend 'pytorch'; did you mean 'torch'"),
        ({"backend": "jax"}, "choose from oneflow, paddle, torch"),
        ({"tp": 2, "pp": 2}, "needs 4 rank.*has 1.*polyshard launch --nproc 4"),
        ({"dp": 0}, "dp is 0"),
        ({"zero": 4}, "zero is 4; give a ZeRO level"),
        ({"zero": True}, "zero is True; give a ZeRO level"),
        ({"sequence": "no"}, "sequence is 'no'; give True or False"),
        ({"device": "tpu"}, "choose from auto, cpu, cuda"),
        ({"device": "cuda:x"}, "unknown device 'cuda:x'; did you mean 'cuda:0'"),
        ({"device": "cuda:99"}, r"device is 'cuda:99', and torch sees \d+ GPU"),
        ({"kernels": "fused"}, "kernels is 'fused'; choose from auto, plain"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        polyshard.init(**arguments)


def test_init_takes_sequence_parallelism_and_zero_which_only_built_models_use():
    mesh = polyshard.init(device="cpu", sequence=True, zero=3)
    assert mesh.layout == Layout(sequence=True, zero=3)
    assert repr(mesh).endswith("dp=1, sequence=True, zero=3)")
    with pytest.raises(InputError, match="shard cannot take a mesh with sequence=True and zero=3"):
        polyshard.shard(object(), mesh)
    with pytest.raises(InputError, match="ColumnParallelLinear cannot take a mesh with sequence"):
        polyshard.ColumnParallelLinear(mesh, 4, 4)


def test_too_few_gpus_is_an_error_and_not_a_fallback(ops):
    job = Job(local_size=len(ops.gpus()) + 1)
    with pytest.raises(ValueError, match=r"needs a GPU for each.*use device 'cpu'"):
        type(ops)(job, "cuda")


def test_cores_are_divided_among_local_ranks(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert [Job(local_size=n).threads for n in (1, cores(), 99 * cores())] == [cores(), 1, 1]
    monkeypatch.setenv("OMP_NUM_THREADS", "3,2")
    assert Job(local_size=8).threads == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "0")
    with pytest.raises(ValueError, match="OMP_NUM_THREADS is '0'"):
        _ = Job().threads


def test_checking_a_port_finds_a_server_and_takes_no_ranks_connection(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with pytest.raises(InputError, match=f"cannot meet at port {port}"):
            Job(port=port).check_port(port)

    listening, close = [], socket.socket.close

    def note(probe):
        listening.append(probe.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
        close(probe)

    monkeypatch.setattr(socket.socket, "close", note)
    Job(port=port).check_port(port)
    assert set(listening) == {0}


def test_half_a_launchers_variables_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="WORLD_SIZE is 2 but RANK is not set"):
        polyshard.init()


def run(code):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return done.stdout + done.stderr


@pytest.mark.slow
def test_listing_backends_imports_no_framework():
    code = """
import sys, polyshard, polyshard.cli, polyshard.api
backends = sorted(polyshard.core.registry.discover().backends)
print(backends, set(backends) & set(sys.modules))
"""
    assert run(code) == "['oneflow', 'paddle', 'torch'] set()\n"


@pytest.mark.slow
def test_starting_a_backend_is_silent_and_leaves_no_launcher_variables(backend):
    code = f"""
import logging, os, polyshard
before = dict(os.environ)
polyshard.init("{backend}")
changed = [k for k in ("RANK", "MASTER_PORT", "OMP_NUM_THREADS") if os.getenv(k) != before.get(k)]
print(changed, logging.getLevelName(logging.root.level))
"""
    assert run(code) == "[] WARNING\n"


SLURM = {"SLURM_PROCID": "9", "SLURM_NTASKS": "12", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "1"}
SRUN = {"SLURM_STEP_ID": "0", "SLURM_NODEID": "2", "SLURM_STEP_NODELIST": "gpu[07-08,11],other"}
FOUR_A_HOST = {"SLURM_STEP_TASKS_PER_NODE": "4(x3)"}
FIRST = {"MASTER_ADDR": "first", "MASTER_PORT": "7"}
COPIED = FIRST | {"WORLD_SIZE": "12", "RANK": "9"}
PADDLE = {"PADDLE_TRAINERS_NUM": "4", "PADDLE_TRAINER_ID": "3", "PADDLE_MASTER": "first:6170"}


@pytest.mark.parametrize(
    ("variables", "job"),
    [
        (SLURM, Job()),  # the batch script itself
        (
            SLURM | SRUN | {"SLURM_STEP_TASKS_PER_NODE": "4(x2),2(x2)"},
            Job(9, 12, 1, 2, "gpu07", 20028),
        ),
        (SLURM | FIRST, Job()),
        (SLURM | SRUN | {"SLURM_STEP_ID": "4294967290"}, Job()),  # salloc's shell
        (SLURM | SRUN | FIRST, Job(9, 12, 1, 12, "first", 7)),
        (SLURM | SRUN | FOUR_A_HOST | COPIED, Job(9, 12, 1, 4, "first", 7)),
        (
            PADDLE | {"PADDLE_LOCAL_RANK": "1", "PADDLE_LOCAL_SIZE": "2"},
            Job(3, 4, 1, 2, "first", 6170),
        ),
    ],
)
def test_other_launchers_variables(monkeypatch, variables, job):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert Job.current() == job


TWO_BY_EIGHT = {"WORLD_SIZE": "16", "RANK": "11", "LOCAL_RANK": "3"} | FIRST
BOUND = SLURM | SRUN | FOUR_A_HOST | {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=1"}
TORCHRUN = TWO_BY_EIGHT | {"LOCAL_WORLD_SIZE": "8"}


@pytest.mark.parametrize(
    ("variables", "device", "seen", "gpu"),
    [
        (TORCHRUN, "auto", 8, 3),
        (TORCHRUN, "auto", 0, None),
        (TORCHRUN, "cuda:1", 2, 1),
        (TORCHRUN, "auto", 4, "each of this host's 8 rank.*sees 4.*'cuda:0'"),
        (TWO_BY_EIGHT, "cuda", 8, 3),
        (TWO_BY_EIGHT, "cuda", 2, "sees 2"),
        (BOUND, "cuda", 1, 0),
        (BOUND | COPIED, "cuda", 1, 0),
        (SLURM | SRUN | FOUR_A_HOST | {"SLURM_GPUS_PER_TASK": "1"}, "auto", 1, 0),
        (SLURM | SRUN | FOUR_A_HOST | {"SLURMD_TRES_BIND": "gpu:per_task:1"}, "auto", 1, 0),
        (BOUND, "cuda", 4, 1),  # --gpu-bind=none
        (BOUND | TORCHRUN, "cuda", 1, "sees 1"),  # a task's GPU is not one for each of its children
        (SLURM | SRUN | FOUR_A_HOST, "cuda", 1, "sees 1"),
    ],
)
def test_each_rank_finds_its_gpu(monkeypatch, variables, device, seen, gpu):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if isinstance(gpu, str):
        with pytest.raises(ValueError, match=gpu):
            choose_gpu(device, Job.current(), seen, "torch")
    else:
        assert choose_gpu(device, Job.current(), seen, "torch") == gpu


@pytest.mark.parametrize(("seen", "is_warned"), [(1, True), (4, False)])
def test_tasks_that_cannot_see_each_others_gpus_are_warned(monkeypatch, caplog, seen, is_warned):
    for name, value in (BOUND | {"SLURM_LOCALID": "0"}).items():
        monkeypatch.setenv(name, value)
    assert choose_gpu("cuda", Job.current(), seen, "torch") == 0
    assert ("--gpus-per-node=4 in place of --gpus-per-task" in caplog.text) == is_warned


TASK = SLURM | SRUN | FOUR_A_HOST


@pytest.mark.parametrize(
    ("variables", "allowed", "threads"),
    [
        (TASK | {"SLURM_CPUS_PER_TASK": "12"}, 12, 12),
        (TASK | {"SLURM_CPUS_PER_TASK": "12"}, 96, 12),  # --cpu-bind=none
        (TASK | {"SLURM_CPUS_ON_NODE": "48"}, 12, 12),  # --exclusive
        (TASK | {"SLURM_CPUS_ON_NODE": "48"}, 48, 12),
        (TASK | {"SLURM_CPUS_PER_TASK": "48"} | TORCHRUN, 48, 6),  # a task's children share its set
    ],
)
def test_cores_that_srun_has_bound_are_not_divided_again(monkeypatch, variables, allowed, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert Job.current().threads == threads


def test_a_checkout_that_is_not_installed_has_its_backends(monkeypatch):
    monkeypatch.setattr(registry, "_installed", lambda *folders: [])
    assert sorted(registry.discover().backends) == ["oneflow", "paddle", "torch"]


def test_a_plugin_that_is_installed_while_python_runs_is_found(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    assert not registry.discover().broken
    (info := tmp_path / "late-1.dist-info").mkdir()
    (info / "entry_points.txt").write_text("[polyshard]\nlate = a_missing_module")
    assert list(registry.discover().broken) == ["late"]


def _join_wrongly(mesh, how):
    job, layout, settings = mesh.backend.job, Layout(tp=2), {"train.lr": 1}
    if (how, mesh.rank) == ("layout", 1):
        layout = Layout(dp=2)
    if (how, mesh.rank) == ("zero", 1):
        layout = replace(layout, zero=3)
    if (how, mesh.rank) == ("config", 1):
        settings["train.lr"] = 2
    if how == "hosts":
        job = replace(job, local_rank=0)
    with pytest.raises(InputError) as caught:
        join(mesh.backend.name, layout, "cpu", "auto", job, settings)
    return str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("layout", "tp is 2 on rank 0 and 1 on rank 1"),
        ("zero", "zero is 0 on rank 0 and 3 on rank 1"),
        ("config", "train.lr is 1 on rank 0 and 2 on rank 1"),
        ("hosts", "across two hosts"),
    ],
)
def test_ranks_that_do_not_fit_together_are_all_told(ranks, how, message):
    assert all(message in error for error in ranks.run("tp=2", _join_wrongly, how))
