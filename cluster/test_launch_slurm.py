"""launch/slurm.sh on a real Slurm of one node, which lives in a temporary folder."""

import contextlib
import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from launch_support import AWKWARD, Sandbox, wait_for

from support import PLM, arguments, logged

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
PlugStackConfig={folder}/plugstack.conf
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
KillWait=1
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16
PartitionName=all Nodes=localhost Default=YES
"""


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def slurm(config, *command):
    environment = {"PATH": os.environ["PATH"], "SLURM_CONF": str(config)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.strip()


@pytest.fixture(scope="module")
def config():
    daemons = {
        name: shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin") for name in ("munged", "slurmctld", "slurmd")
    }
    if not all(daemons.values()):
        pytest.skip("Slurm is not installed: apt-get install slurm-wlm munge")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))  # short enough for sockets
        config, key, user = folder / "slurm.conf", folder / "munge.key", getpass.getuser()
        host = socket.gethostname().split(".")[0]
        config.write_text(CONFIG.format(host=host, ports=free_ports(2), user=user, folder=folder))
        key.touch(0o600)
        key.write_bytes(os.urandom(128))

        def serve(name, *options):
            daemon = stack.enter_context(subprocess.Popen([daemons[name], *options], env={"SLURM_CONF": str(config)}))
            stack.callback(daemon.kill)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        serve("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists, 30)
        serve("slurmctld", "-D", "-i")
        serve("slurmd", "-D", "-N", "localhost")
        wait_for(lambda: slurm(config, "sinfo", "--noheader", "--format=%t") == "idle", 60)
        yield config
        slurm(config, "scancel", f"--user={user}")
        wait_for(lambda: not slurm(config, "squeue", "--noheader"), 60)


class Cluster(Sandbox):
    def __init__(self, folder, config):
        folder.mkdir(exist_ok=True)
        super().__init__(folder)
        self.config = config
        self.link("sbatch", "srun", "scontrol")
        self.environment["SLURM_CONF"] = str(config)

    def submit(self, *words):
        return self.run("slurm.sh", *words).stdout.strip()

    def outcome(self, job):
        """Waits for the job's end, and gives the state and exit status of each of its array's tasks."""

        def ended():
            fields = "--Format=State,exit_code"
            lines = slurm(self.config, "squeue", "--noheader", "--states=all", "--array", f"--jobs={job}", fields)
            tasks = [(state, int(code) >> 8) for state, code in map(str.split, lines.splitlines())]
            return all(state in ("COMPLETED", "FAILED", "CANCELLED") for state, _ in tasks) and tasks

        return wait_for(ended, 200)

    def log(self):
        return "".join(path.read_text() for path in self.folder.glob("plm-*.log"))


@pytest.fixture
def box(tmp_path, config):
    with Cluster(tmp_path, config) as box:
        yield box
        print(box.log())


def test_a_dry_run_asks_for_a_task_for_each_gpu(tmp_path):
    options = ["--dry-run", "--nodes", 4, "--gpus", 8, "--grace", 90, "--sbatch", "--comment=my job"]
    words = shlex.split(Sandbox(tmp_path).run("slurm.sh", *options, "plm", *AWKWARD).stdout)
    assert {"--nodes=4", "--ntasks-per-node=8", "--gres=gpu:8", "--signal=TERM@90", "--comment=my job"} <= set(words)
    assert shlex.split(words[-1]) == ["plm", *AWKWARD]


@pytest.mark.slow
def test_two_tasks_train_one_run(box, small):
    (port,) = free_ports(1)
    box.environment |= {"JAX_COORDINATOR_PORT": str(port), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    job = box.submit("--tasks", 2, PLM, "train", "fast", *arguments(small), "out=run")
    assert box.outcome(job) == [("COMPLETED", 0)]
    assert [row["step"] for row in logged(box.folder / "run") if "loss" in row] == [1, 2, 3, 4, 5, 6]
    assert "2 hosts" in box.log()


def test_a_second_submission_waits_and_arguments_arrive_intact(box):
    box.plan(["wait"], ["wait"])
    first, second = (box.submit("--tasks", 2, "plm", *AWKWARD) for _ in range(2))
    box.wait_for_calls(2)
    wait_for(lambda: slurm(box.config, "squeue", "--noheader", f"--jobs={second}", "--format=%r") == "Dependency", 30)
    box.release()
    assert box.outcome(first) == box.outcome(second) == [("COMPLETED", 0)]
    assert [call["arguments"] for call in box.calls()] == [AWKWARD] * 4


def test_jobs_are_requeued_according_to_their_statuses(tmp_path, config):
    """The jobs run side by side, because Slurm holds a requeued job back for some seconds."""
    with contextlib.ExitStack() as stack:

        def submit(name, plans, *options):
            box = stack.enter_context(Cluster(tmp_path / name, config))
            box.plan(*plans)
            return box, box.submit(*options, "plm", name)

        warned, warned_job = submit("warned", [["wait", 0]] * 2, "--tasks", 2, "--retries", 0)
        killed, killed_job = submit("killed", [["hang"], ["kill"]], "--tasks", 2, "--retries", 1)
        failed, failed_job = submit("failed", [[75], [1]], "--tasks", 2)
        cancelled, cancelled_job = submit("cancelled", [["wait"]] * 2, "--tasks", 2)
        array, array_job = submit("array", [[0], [0], ["kill", 0]], "--array", 3)
        warned.wait_for_calls(2)
        slurm(config, "scancel", "--signal=TERM", warned_job)  # what Slurm sends before the time limit
        cancelled.wait_for_calls(2)
        slurm(config, "scancel", cancelled_job)

        assert warned.outcome(warned_job) == [("COMPLETED", 0)]
        assert (warned.saved(), len(warned.calls())) == ([[signal.SIGTERM]] * 2, 4)
        assert "host 0 attempt 0" in warned.log()
        assert (killed.outcome(killed_job), len(killed.calls())) == ([("FAILED", 137)], 4)
        assert (failed.outcome(failed_job), len(failed.calls())) == ([("FAILED", 1)], 2)
        assert (cancelled.outcome(cancelled_job)[0][0], len(cancelled.calls())) == ("CANCELLED", 2)
        assert array.outcome(array_job) == [("COMPLETED", 0)] * 3
        assert [call["arguments"] for call in array.calls()] == [["array", "--part", f"{i}/3"] for i in (0, 1, 2, 2)]
        assert not list(tmp_path.glob("*/*.failures"))
