"""launch/tpu.sh against a stand-in gcloud, whose two workers are local processes."""

import json
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import standin_gcloud
import yaml
from launch_support import AWKWARD, HERE, Sandbox, is_alive, wait_for

from support import PLM, arguments, logged

SHAPE = ["--type", "v5litepod-16", "--version", "v2-alpha-tpuv5-lite", "--spot"]
RELAUNCH = ["relaunch", *SHAPE, "--poll", 0]
# pip puts a uv in its target, and that uv a `plm` in the environment, provided that it is run in the project.
PIP = 'while [ "$1" != --target ]; do shift; done; mkdir -p "$2/bin"; ln -sf "$PATH/uv" "$2/bin/uv"'
UV = """test -f pyproject.toml -a -f constraints.txt -a -f plm_jax/cli.py -a -f configs/fast.yaml || exit 1
mkdir -p "$HOME/plm/venv/bin"; ln -sf "$PATH/installed-plm" "$HOME/plm/venv/bin/plm"
"""


class Cloud(Sandbox):
    def __init__(self, folder):
        super().__init__(folder)
        self.cloud, self.pod = folder / "cloud", folder / "cloud/zone-a/pod"
        self.cloud.mkdir()
        self.environment["STANDIN_CLOUD"] = str(self.cloud)
        self.python_program("gcloud", HERE / "standin_gcloud.py")
        self.program("python3", PIP)
        self.program("uv", UV)
        (self.bin / "plm").rename(self.bin / "installed-plm")

    def tpu(self, action, *words, status=0):
        return self.run("tpu.sh", action, "pod", "--zone", "zone-a", *words, status=status)

    def in_background(self, action, *words, **options):
        return self.start("tpu.sh", action, "pod", "--zone", "zone-a", *words, **options)

    def asked(self, verb):
        lines = (self.cloud / "calls.jsonl").read_text().split("\n")[:-1]
        return [call for call in map(json.loads, lines) if call["verb"] == verb]

    def wait_for_more(self, verb):
        count = len(self.asked(verb))
        wait_for(lambda: len(self.asked(verb)) >= count + 3)

    def set_state(self, state):
        (self.pod / "next").write_text(state)
        (self.pod / "next").rename(self.pod / "state")

    def pre_empt(self):
        self.set_state("HIDING")  # any state that is waited out, so that the workers are dead before the next is seen
        standin_gcloud.power_off(self.pod)
        self.set_state("PREEMPTED")


@pytest.fixture
def box(tmp_path):
    with Cloud(tmp_path) as box:
        yield box


def test_each_action_by_hand_and_twice(box):
    box.plan(["wait"], ["wait"])
    box.run("tpu.sh", "create", "pod-2", "--zone", "zone-a", *SHAPE)
    for _ in range(2):
        box.tpu("create", *SHAPE, "--project", "mine", "--create-option", "--description=it's $(mine)")
    _, creation = box.asked("create")
    assert creation.items() >= {"--spot": "", "--project": "mine", "--description": "it's $(mine)"}.items()

    box.tpu("run", "--", "plm", status=127)  # not installed yet
    for _ in range(2):
        box.tpu("install")
    for _ in range(2):
        box.tpu("run", "--", "plm", *AWKWARD)
        box.wait_for_calls(2)
    assert "another job" in box.tpu("run", "--", "plm", "other", status=2).stderr
    assert "another job" in box.tpu("install", status=2).stderr
    assert [call["arguments"] for call in box.calls()] == [AWKWARD] * 2
    assert all(is_alive(call["pid"]) for call in box.calls())

    logs = box.in_background("logs", stdout=subprocess.PIPE, text=True)
    assert {logs.stdout.readline(), logs.stdout.readline()} == {"host 0 attempt 0\n", "host 1 attempt 0\n"}
    for _ in range(2):
        box.tpu("stop")
        assert box.saved() == [[signal.SIGTERM]] * 2
    assert logs.communicate(timeout=60)[0].count("status 130") == 2

    for _ in range(2):
        box.tpu("delete")
    assert [path.name for path in box.pod.parent.iterdir()] == ["pod-2"]


def test_a_start_that_gcloud_repeats_makes_no_second_job(box):
    box.plan(["hang"], ["hang"])
    box.tpu("create", *SHAPE)
    box.tpu("install")
    *looks, start = box.tpu("run", "--dry-run", "--", "plm").stdout.splitlines()
    subprocess.run(["sh", "-ec", "\n".join([*looks, start, start])], env=box.environment, check=True)
    box.wait_for_calls(2)
    box.tpu("stop", "--force")
    assert [is_alive(call["pid"]) for call in box.calls()] == [False] * 2


def test_a_dry_run_prints_what_a_shell_can_run(box):
    printed = box.tpu(*RELAUNCH, "--dry-run", "--", "plm", *AWKWARD).stdout
    for action in "logs", "stop", "delete":
        assert box.tpu(action, "--dry-run").stdout.startswith("gcloud ")
    assert not any(box.cloud.iterdir())
    assert not (box.folder / "cache").exists()
    subprocess.run(["sh", "-ec", printed], cwd=box.folder, env=box.environment, check=True)
    box.wait_for_calls(2)
    assert [call["arguments"] for call in box.calls()] == [AWKWARD] * 2


def test_relaunch_deletes_only_a_pre_empted_tpu(box):
    box.plan(["wait", 0], ["wait", 0])
    relaunch = box.in_background(*RELAUNCH, "--", "plm")
    box.wait_for_calls(2)
    for verb in "list", "ssh":
        (box.cloud / f"fail-{verb}").touch()
        box.wait_for_more(verb)
        (box.cloud / f"fail-{verb}").unlink()
    box.set_state("REPAIRING")
    box.wait_for_more("list")
    assert (len(box.asked("create")), len(box.asked("delete")), len(box.calls())) == (1, 0, 2)
    assert all(is_alive(call["pid"]) for call in box.calls())

    (box.cloud / "fail-create").touch()  # no capacity for a while
    box.pre_empt()
    box.wait_for_more("create")
    (box.cloud / "fail-create").unlink()
    assert relaunch.wait(60) == 0
    assert (len(box.asked("delete")), len(box.calls())) == (1, 4)


@pytest.mark.parametrize(
    ("plans", "status", "attempts"),
    [
        (([75], [1]), 1, 1),
        (([2], ["hang"]), 2, 1),
        ((["hang"], ["kill"]), 137, 2),
        (([130, 75, 0], [130, "kill", 0]), 0, 3),
    ],
)
def test_relaunch_follows_the_statuses(box, plans, status, attempts):
    box.plan(*plans)
    box.tpu(*RELAUNCH, "--retries", 1, "--", "plm", status=status)
    assert [is_alive(call["pid"]) for call in box.calls()] == [False] * 2 * attempts
    assert not box.asked("delete")


def test_relaunch_gives_up_on_a_broken_installation(box):
    box.program("uv", "exit 1")
    assert "installation failed" in box.tpu(*RELAUNCH, "--retries", 1, "--", "plm", status=1).stderr


def test_relaunch_takes_over_a_running_job_and_ends_when_it_is_stopped(box):
    box.plan(["wait"], ["wait"])
    first = box.in_background(*RELAUNCH, "--", "plm")
    box.wait_for_calls(2)
    first.terminate()
    first.wait()
    second = box.in_background(*RELAUNCH, "--", "plm")
    box.wait_for_more("ssh")
    box.tpu("stop")
    assert second.wait(60) == 130
    assert len(box.calls()) == 2
    assert not list(box.folder.glob("cache/*/*"))


@pytest.mark.slow
def test_a_real_run_finishes_after_a_pre_emption(box, small):
    box.program("installed-plm", f'exec {shlex.quote(PLM)} "$@"')
    run = box.folder / "run"
    settings = small | {"out": run, "steps": 100, "checkpoint.every": 10}
    relaunch = box.in_background(*RELAUNCH, "--poll", 1, "--", "plm", "train", "fast", *arguments(settings))
    wait_for(lambda: relaunch.poll() is not None or (run / "checkpoints/10").exists(), 200)
    box.pre_empt()
    assert not (run / "checkpoints/100").exists()
    assert relaunch.wait(200) == 0
    assert len(box.asked("create")) == 2
    assert [row["step"] for row in logged(run) if "loss" in row] == list(range(1, 101))
    assert "going on from step" in box.tpu("logs").stdout


def test_the_stand_in_takes_only_flags_that_gcloud_has():
    """Reads the command tree that the Google Cloud SDK ships, and runs nothing of it."""
    sdk = Path(shutil.which("gcloud") or "/").resolve().parent.parent
    reference = sdk / "data/cli/gcloud_completions.py"
    if not reference.exists():
        pytest.skip("the Google Cloud SDK is not installed")
    text = reference.read_text()
    tree = json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    commands = tree["commands"]["compute"]["commands"]["tpus"]["commands"]["tpu-vm"]["commands"]
    # The tree leaves out a flag that has the name of a global one, so create's --version is read from its definition.
    assert "tpu_vm.flags:version" in (sdk / "lib/surface/compute/tpus/tpu_vm/create.yaml").read_text()
    version = yaml.safe_load((sdk / "lib/googlecloudsdk/command_lib/compute/tpus/tpu_vm/flags.yaml").read_text())[
        "version"
    ]
    commands["create"]["flags"][f"--{version['arg_name']}"] = version.get("type", "value")
    for verb, flags in standin_gcloud.FLAGS.items():
        known = tree["flags"] | commands[verb]["flags"]
        ours = standin_gcloud.GLOBAL_FLAGS | flags
        assert {flag: known[flag] != "bool" for flag in ours} == ours
