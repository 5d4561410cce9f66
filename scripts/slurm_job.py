"""Run the guide's batch script under real Slurm, interrupt it in three ways, and see it resume.

Usage: python scripts/slurm_job.py [BACKEND,...]

The cluster has two nodes, whose GPUs are placeholders. Its config, key, state and logs are in a
temporary folder. It lives in namespaces of its own, in which loopback is the only network, so
nothing outside can reach it, and the kernel ends all of its processes when this script ends.
It needs Linux, and root, as slurmd does.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GUIDE = ROOT / "docs/guides/pretrain-on-several-hosts.md"
PACKAGES = {
    "munged": "munge",
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "sbatch": "slurm-client",
    "ip": "iproute2",
    "unshare": "util-linux",
    "mount": "mount",
}
NODES = {"node01": "127.0.0.2", "node02": "127.0.0.3"}
FINAL_STATES = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")
WAIT_SECONDS = 180  # for any one event
STEPS_BETWEEN = 5  # the least that the job trains after each start

SLURM_CONF = """
ClusterName=polyshard
SlurmctldHost=localhost
SlurmUser=root
# cred_expire is also how long a requeued job waits, and is 120 seconds by default.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
# The machine's cgroups are left alone.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
# The nodes claim the CPUs and GPUs that the guide asks for.
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=DEFAULT CPUs=16 Gres=gpu:2
{nodes}
PartitionName=normal Nodes=ALL PriorityTier=1 PreemptMode=REQUEUE Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""

# A stand-in for the guide's example. It saves only when it stops, and its dropout makes the loss
# depend on the random state too.
RUN_CONFIG = """
backend = "{backend}"
device = "cpu"

[model]
type = "llama"
hidden_size = 32
intermediate_size = 48
num_hidden_layers = 2
num_attention_heads = 4
attention_dropout = 0.1

[data]
path = "{text}"
tokenizer = "bytes"
seq_len = 16

[train]
steps = 1000000
stop_after = {stop_after}
save_every = 1000000
batch_size = 4
lr = 1e-3
warmup_steps = 10
"""

# This prints one line in one write, so that the tasks' lines do not mix.
SHOW_JOB = """
import dataclasses, json, os
from polyshard.core.job import Job
os.write(1, (json.dumps(dataclasses.asdict(Job.current())) + "\\n").encode())
"""


class Failure(Exception):
    """A check has failed, or Slurm would not run."""


def run(*words: str | Path, cwd: Path | None = None) -> str:
    """Run a command that must succeed, and return its output."""
    done = subprocess.run(words, cwd=cwd, capture_output=True, text=True, timeout=WAIT_SECONDS)
    if done.returncode:
        raise Failure(f"`{' '.join(map(str, words))}` failed: {done.stderr.strip()}")
    return done.stdout.strip()


def batch_script() -> str:
    """Return the batch script that the guide shows."""
    blocks = re.findall(r"^```sh\n(.*?)^```", GUIDE.read_text(), re.MULTILINE | re.DOTALL)
    scripts = [block for block in blocks if "#SBATCH" in block]
    if len(scripts) != 1:
        raise Failure(f"{GUIDE} should show one batch script, and shows {len(scripts)}")
    return scripts[0]


class Cluster:
    """A munged, a slurmctld, and a slurmd for each node. They end with the PID namespace."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.daemons: dict[str, subprocess.Popen[bytes]] = {}
        # The files vanish with the namespace. munged insists that everyone can reach its socket.
        run("mount", "--types=tmpfs", "--options=mode=711", "tmpfs", folder)
        self._make_network()
        self._write_config()
        run("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._start("munged", "munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        self.wait_for("munged to listen", (folder / "munge.socket").exists)
        self._start("slurmctld", "slurmctld", "-D")
        for node in NODES:
            self._start(node, "slurmd", "-D", "-N", node)
        self.wait_for("idle nodes", lambda: run("sinfo", "--noheader", "--format=%T") == "idle")

    def wait_for(self, event: str, has_happened: Callable[[], object]) -> None:
        """Wait for the event, and fail if it takes too long or a daemon ends."""
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            for name, daemon in self.daemons.items():
                if daemon.poll() is not None:
                    raise Failure(f"the daemon {name} ended with status {daemon.returncode}")
            if has_happened():
                return
            if time.monotonic() > deadline:
                raise Failure(f"waited {WAIT_SECONDS} s for {event}")
            time.sleep(0.25)

    def _make_network(self) -> None:
        run("ip", "link", "set", "lo", "up")
        for address in NODES.values():  # with only 127.0.0.1, glibc tells Slurm there is no IPv4
            run("ip", "address", "add", f"{address}/8", "dev", "lo")
        run("hostname", "localhost")
        hosts = {"localhost": "127.0.0.1"} | NODES
        (self.folder / "hosts").write_text("".join(f"{hosts[name]} {name}\n" for name in hosts))
        run("mount", "--bind", self.folder / "hosts", "/etc/hosts")  # in our mount namespace only

    def _write_config(self) -> None:
        folder = self.folder
        nodes = "\n".join(f"NodeName={name} Port={6818 + n}" for n, name in enumerate(NODES))
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, nodes=nodes))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        for name in ("gpu0", "gpu1"):
            (folder / name).symlink_to(os.devnull)
        os.environ["SLURM_CONF"] = str(folder / "slurm.conf")

    def _start(self, name: str, *command: str) -> None:
        with (self.folder / f"{name}.log").open("w") as log:
            self.daemons[name] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self.folder
            )


class BatchJob:
    """One submission of the guide's script, unchanged, from a folder of its own."""

    def __init__(self, cluster: Cluster, name: str, backend: str, stop_after: int) -> None:
        self.cluster, self.folder, self.backend = cluster, cluster.folder / name, backend
        (self.folder / "examples").mkdir(parents=True)
        (self.folder / "pretrain.sbatch").write_text(batch_script())
        self.configure(stop_after)
        self.id = run("sbatch", "--parsable", "pretrain.sbatch", cwd=self.folder)
        self.stops: list[int] = []  # the last finished step at each interruption

    def configure(self, stop_after: int) -> None:
        """Write the config that the job reads at its next start."""
        text = RUN_CONFIG.format(backend=self.backend, text=ROOT / "LICENSE", stop_after=stop_after)
        (self.folder / "examples/tiny-llama.toml").write_text(text)

    def field(self, name: str) -> str:
        """Return one field of Slurm's record of the job."""
        return dict(re.findall(r"(\w+)=(\S*)", run("scontrol", "show", "job", self.id)))[name]

    def output(self) -> str:
        """Return what the job has printed, over all of its starts."""
        return (self.folder / f"slurm-{self.id}.out").read_text()

    def losses(self) -> list[float]:
        """Return the loss of each finished step."""
        path = self.folder / "runs/pretrain/metrics.jsonl"
        lines = path.read_text().rpartition("\n")[0].splitlines() if path.exists() else []
        return [json.loads(line)["loss"] for line in lines]

    def saved_step(self, cause: str) -> int:
        """Return the last finished step, which must have a checkpoint."""
        step = len(self.losses())
        if not (self.folder / f"runs/pretrain/checkpoints/step-{step:08}").exists():
            raise Failure(f"after {cause}, step {step} was finished but not saved")
        return step

    def wait_for(self, event: str, has_happened: Callable[[], object]) -> None:
        """Wait for the event, and fail if the job ends without it."""

        def check() -> object:
            state, happened = self.field("JobState"), has_happened()
            if not happened and state in FINAL_STATES:
                raise Failure(f"job {self.id} ended as {state} while we waited for {event}")
            return happened

        self.cluster.wait_for(event, check)

    def wait_for_steps(self) -> None:
        """Wait until the job has trained for some steps since its last start."""
        least = max(self.stops, default=0) + STEPS_BETWEEN
        self.wait_for(f"step {least}", lambda: len(self.losses()) >= least)

    def wait_for_requeue(self, cause: str) -> None:
        """Wait until the job is back in the queue, and check that its last step is saved."""
        self.wait_for(f"a requeue after {cause}", lambda: self.field("JobState") == "PENDING")
        step = self.saved_step(cause)
        self.stops.append(step)
        print(f"{self.backend}: {cause}: saved step {step}, and was requeued", flush=True)

    def wait_for_success(self) -> None:
        """Wait until the job has ended with status 0."""
        self.wait_for("its success", lambda: self.field("JobState") == "COMPLETED")


def reach_time_limit(job: BatchJob) -> None:
    """Bring the limit so near that Slurm sends the script's --signal, within half a minute."""
    limit = job.field("TimeLimit")
    run("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")
    job.wait_for_requeue("the time limit's signal")
    run("scontrol", "update", f"JobId={job.id}", f"TimeLimit={limit}")


def preempt(job: BatchJob, grace: int) -> None:
    """Take the job's nodes for a job of the higher partition, and then give them back."""
    run("scontrol", "update", "PartitionName=normal", f"GraceTime={grace}")
    options = ["--partition=urgent", f"--nodes={len(NODES)}", "--exclusive", "--output=/dev/null"]
    urgent = run("sbatch", "--parsable", *options, "--wrap=sleep 600", cwd=job.folder)
    job.wait_for_requeue(f"preemption with GraceTime={grace}")
    job.wait_for("the urgent job", lambda: run("squeue", "-hj", urgent, "-o%T") == "RUNNING")
    run("scancel", urgent)


def check_variables(folder: Path) -> None:
    """Check what `Job.current` makes of the variables that Slurm really sets."""
    script = folder / "show_job.py"
    script.write_text(SHOW_JOB)
    show = shlex.join([sys.executable, str(script)])

    def expect(command: str, **expected: list[object]) -> None:
        output = run("sh", "-c", command, cwd=folder)
        jobs = sorted(map(json.loads, output.splitlines()), key=lambda job: job["rank"])
        found = {name: [job[name] for job in jobs] for name in expected}
        if found != expected or len({job["port"] for job in jobs}) != 1:
            raise Failure(f"`{command}` should give one port and {expected}, and gave {jobs}")

    expect(
        f"srun --nodes=2 --ntasks=3 --cpus-per-task=8 --gpus-per-node=2 {show}",
        rank=[0, 1, 2],
        size=[3, 3, 3],
        local_rank=[0, 1, 0],
        local_size=[2, 2, 1],
        host=["node01"] * 3,
        cpus=[8, 8, 8],
        gpus_are_bound=[False] * 3,
    )
    expect(f"srun --ntasks=2 --gpus-per-task=1 {show}", gpus_are_bound=[True, True])
    allocation = "--quiet --nodes=2 --ntasks-per-node=2"
    expect(  # a step that is smaller than its allocation
        f"salloc {allocation} srun --nodes=1 --ntasks=2 --nodelist=node02 {show}",
        size=[2, 2],
        local_size=[2, 2],
        host=["node02"] * 2,
    )
    # Without srun, the command is no rank, and would start its own.
    expect(f"salloc {allocation} {show}", size=[1])
    expect(f"sbatch {allocation} --wait -o plain --wrap={shlex.quote(show)} && cat plain", size=[1])
    print("each task finds its place from Slurm's variables", flush=True)


def check_cancelling(cluster: Cluster, backend: str) -> None:
    """Check that scancel saves the run, and that its SIGTERM does not make the script requeue."""
    job = BatchJob(cluster, "cancelled", backend, stop_after=1_000_000)
    job.wait_for_steps()
    run("scancel", job.id)
    job.wait_for("its end", lambda: job.field("JobState") in FINAL_STATES)
    state = job.field("JobState")
    if state != "CANCELLED":
        raise Failure(f"after scancel, job {job.id} is {state}")
    print(f"{backend}: scancel: saved step {job.saved_step('scancel')}, and ended", flush=True)


def check_resuming(cluster: Cluster, backend: str) -> None:
    """Interrupt one job three times, and compare its losses with those of an unbroken one."""
    job = BatchJob(cluster, backend, backend, stop_after=1_000_000)
    job.wait_for_steps()
    reach_time_limit(job)
    for grace in (60, 0):
        job.wait_for_steps()
        preempt(job, grace)
    last = job.stops[-1] + STEPS_BETWEEN
    job.configure(stop_after=last)
    job.wait_for_success()
    resumed = [int(step) for step in re.findall(r"resuming after step (\d+)", job.output())]
    if resumed != job.stops:
        raise Failure(f"the job stopped after steps {job.stops}, and resumed after {resumed}")

    unbroken = BatchJob(cluster, f"{backend}-unbroken", backend, stop_after=last)
    unbroken.wait_for_success()
    if job.losses() != unbroken.losses() or len(job.losses()) != last:
        raise Failure(f"the losses are {job.losses()}, and unbroken {unbroken.losses()}")
    print(f"{backend}: lost no step, and all {last} losses equal an unbroken job's", flush=True)


def inside(backends: str, folder: Path) -> None:
    """Start the cluster and check each backend. A failure shows the end of every log."""
    try:
        cluster = Cluster(folder)
        print(f"{run('sinfo', '--version')} is running, with {len(NODES)} nodes", flush=True)
        check_variables(folder)
        for backend in backends.split(","):
            check_resuming(cluster, backend)
        check_cancelling(cluster, backend)
    except (Failure, subprocess.TimeoutExpired) as failure:
        for log in [*sorted(folder.glob("*.log")), *sorted(folder.glob("*/slurm-*.out"))]:
            lines = log.read_text(errors="replace").splitlines()[-30:]
            print(f"--- {log.relative_to(folder)}", *lines, sep="\n", file=sys.stderr)
        sys.exit(f"error: {failure}")


def main(backends: str = "torch") -> int:
    """Check the prerequisites, and run `inside` in new namespaces."""
    folders = [str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"]
    path = os.pathsep.join(folders)
    if missing := [name for name in PACKAGES if not shutil.which(name, path=path)]:
        packages = " ".join(PACKAGES[name] for name in missing)
        sys.exit(
            f"error: this test needs Slurm, and did not find {', '.join(missing)}; on Debian or "
            f"Ubuntu, run `apt-get install --no-install-recommends {packages}`"
        )
    if os.geteuid() != 0:
        sys.exit("error: slurmd and the namespaces need root; run `sudo make test-slurm`")
    # Variables that are meant for a real cluster must not lead the commands to it.
    theirs = ("SLURM", "SBATCH_", "SALLOC_", "SRUN_", "SQUEUE_", "SINFO_", "SCANCEL_", "MASTER_")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # to clean up
    with tempfile.TemporaryDirectory(prefix="polyshard-slurm-") as folder:
        # Four ranks share this machine's cores, whatever the nodes claim.
        variables |= {"PATH": path, "OMP_NUM_THREADS": "1", "POLYSHARD_CACHE": f"{folder}/cache"}
        unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        init = ["sh", "-c", '"$@"; exit $?', "sh"]  # as process 1, a shell reaps the orphans
        command = [*unshare, *init, sys.executable, __file__, "--inside", backends, folder]
        return subprocess.run(command, env=variables).returncode


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        inside(sys.argv[2], Path(sys.argv[3]))
    else:
        sys.exit(main(*sys.argv[1:]))
