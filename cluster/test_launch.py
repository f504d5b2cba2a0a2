"""What all launch scripts have in common, local processes, and the JobSet."""

import os
import re
import shlex
import signal
import subprocess

import pytest
import yaml
from launch_support import AWKWARD, LAUNCH, Sandbox, is_alive, wait_for

JOBSET = ["jobset.sh", "--name", "job", "--image", "image:1"]


@pytest.fixture
def box(tmp_path):
    with Sandbox(tmp_path) as box:
        yield box


def test_shellcheck_has_no_remarks():
    subprocess.run(["shellcheck", "--external-sources", *LAUNCH.glob("*.sh")], cwd=LAUNCH.parent, check=True)


@pytest.mark.parametrize("script", ["local.sh", "tpu.sh", "slurm.sh", "jobset.sh", "install.sh"])
def test_help_names_every_option(box, script):
    cases = re.findall(r"^ +(--[a-z][-a-z |]*)\)", (LAUNCH / script).read_text(), re.MULTILINE)
    options = {"--dry-run", *re.findall(r"--[-a-z]+", " ".join(cases))}
    assert options <= set(re.findall(r"--[-a-z]+", box.run(script, "--help").stdout))
    assert "unknown option --bogus" in box.run(script, "--bogus", status=2).stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("local.sh --processes 0 plm", "whole number"),
        ("local.sh --devices", "whole number"),
        ("local.sh --processes 2", "no command"),
        ("tpu.sh start pod --zone z", "give an action"),
        ("tpu.sh delete --zone z", "give a name"),
        ("tpu.sh delete pod", "--zone needs"),
        ("tpu.sh create pod --zone z --type t", "--version needs"),
        ("tpu.sh run pod --zone z plm train", "after --"),
        ("tpu.sh delete pod --zone z -- plm", "takes no command"),
        ("slurm.sh --array 4 --nodes 2 plm", "one process"),
        ("slurm.sh --gpus 4 --tasks 2 plm", "leave out --tasks"),
        ("jobset.sh --name Job --image i plm", "give a name"),
        ("jobset.sh --name job --image i --tpu t plm", "--topology needs"),
        ("jobset.sh --name job --image i --tpu t --topology 1x1 plm", "set --chips"),
        ("install.sh venv gpu", "one of"),
    ],
)
def test_mistakes_are_explained(box, line, message):
    assert message in box.run(*line.split(), status=2).stderr


def test_local_hosts_get_their_places_and_arguments(box):
    box.plan([0], [0], [0])
    box.run("local.sh", "--processes", 3, "--devices", 2, "plm", *AWKWARD)
    assert [call["arguments"] for call in box.calls()] == [AWKWARD] * 3
    places = [call["environment"] for call in box.calls()]
    assert [(place["PLM_HOST"], place["PLM_HOSTS"], place["JAX_NUM_CPU_DEVICES"]) for place in places] == [
        (host, "3", "2") for host in "012"
    ]
    (coordinator,) = {place["PLM_COORDINATOR"] for place in places}
    assert coordinator.startswith("127.0.0.1:")


def test_a_local_dry_run_prints_what_a_shell_can_run(box):
    printed = box.run("local.sh", "--dry-run", "plm", *AWKWARD).stdout
    assert not box.calls()
    subprocess.run(["sh", "-c", printed], cwd=box.folder, env=box.environment, check=True)
    assert [call["arguments"] for call in box.calls()] == [AWKWARD] * 2


def test_gpus_are_shared_out(box):
    box.environment.pop("JAX_PLATFORMS", None)
    box.program("nvidia-smi", "for i in 0 1 2 3; do echo GPU $i; done")

    def shares():
        return re.findall(r"JAX_LOCAL_DEVICE_IDS=(\S+)", box.run("local.sh", "--dry-run", "plm").stdout)

    assert shares() == ["0,1", "2,3"]
    assert "there are 4" in box.run("local.sh", "--devices", 3, "plm", status=2).stderr
    box.environment["CUDA_VISIBLE_DEVICES"] = "1,3"
    assert shares() == ["0", "1"]
    box.environment["JAX_PLATFORMS"] = "cpu"
    assert shares() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_each_local_host_as_one_sigterm(box, number):
    box.plan(["wait"], ["wait"])
    launcher = box.start("local.sh", "plm")
    box.wait_for_calls(2)
    os.killpg(launcher.pid, number)  # as a terminal does
    assert launcher.wait(60) == 130
    assert box.saved() == [[signal.SIGTERM]] * 2


def test_a_second_ctrl_c_kills(box):
    box.plan(["hang"], ["hang"])
    launcher = box.start("local.sh", "plm")
    box.wait_for_calls(2)
    launcher.send_signal(signal.SIGINT)
    wait_for((box.records / "heard-0").exists)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) == 137


@pytest.mark.parametrize(
    ("endings", "status"),
    [(["hang", "kill"], 137), ([75, 1, 75], 1), ([1, 2], 2), ([0, 75], 75), ([130, 0], 130), (["hang", 2], 2)],
)
def test_the_most_telling_status_is_kept_and_no_host_is_left(box, endings, status):
    box.plan(*([ending] for ending in endings))
    box.run("local.sh", "--processes", len(endings), "plm", status=status)
    assert not any(is_alive(call["pid"]) for call in box.calls())


def test_local_hosts_do_not_outlive_a_killed_launcher(box):
    box.plan(["hang"], ["hang"])
    launcher = box.start("local.sh", "plm")
    box.wait_for_calls(2)
    os.killpg(launcher.pid, signal.SIGKILL)
    launcher.wait()
    wait_for(lambda: not any(is_alive(call["pid"]) for call in box.calls()), 30)


def test_the_installer_pins_versions_and_adds_the_accelerator(box):
    lines = [shlex.split(line) for line in box.run("install.sh", "--dry-run", "my venv", "cuda13").stdout.splitlines()]
    installs = [line for line in lines if "install" in line]
    assert [line[-1] for line in installs] == ["uv", ".", "jax[cuda13]"]
    assert all("constraints.txt" in line for line in installs)
    assert str(box.folder / "my venv/bin/python") in installs[-1]
    assert not (box.folder / "my venv").exists()


def test_the_image_gets_the_files_that_tpu_workers_get(box):
    printed = box.run("tpu.sh", "--dry-run", "install", "pod", "--zone", "z").stdout
    packed = set(re.search(r"^tar .*__pycache__ (.*)", printed, re.MULTILINE)[1].split())
    copied = " ".join(re.findall(r"^COPY (.*) \S+$", (LAUNCH / "Dockerfile").read_text(), re.MULTILINE)).split()
    allowed = re.findall(r"^!(.*)", (LAUNCH.parent / ".dockerignore").read_text(), re.MULTILINE)
    assert packed == set(copied) == set(allowed)


def parts(manifest):
    jobset = yaml.safe_load(manifest)
    job = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]
    pod = job["template"]["spec"]
    return jobset, job, pod, pod["containers"][0]


def test_the_applied_jobset_has_the_arguments_intact(box):
    box.program("kubectl", 'test "$*" = "apply --filename -" && cat >applied.yaml')
    applied = box.folder / "applied.yaml"
    printed = box.run(*JOBSET, "--dry-run", "plm", *AWKWARD).stdout
    assert not applied.exists()
    subprocess.run(["sh", "-c", printed], cwd=box.folder, env=box.environment, check=True)
    by_hand = applied.read_bytes()
    applied.unlink()
    box.run(*JOBSET, "plm", *AWKWARD)
    assert applied.read_bytes() == by_hand

    def expand(word):  # as Kubernetes does
        return re.sub(r"\$\$|\$\([^)]*\)", lambda match: "$" if match[0] == "$$" else "EXPANDED", word)

    assert [expand(word) for word in parts(by_hand)[3]["command"]] == ["plm", *AWKWARD]


def test_a_gpu_jobset_tells_hosts_their_places_and_follows_the_statuses(box):
    jobset, job, pod, container = parts(
        box.run(*JOBSET, "--print", "--hosts", 3, "--gpus", 8, "--claim", "disk", "--grace", 90, "plm").stdout
    )
    assert job["completions"] == job["parallelism"] == 3
    assert container["resources"] == {"limits": {"nvidia.com/gpu": 8}}
    assert pod["terminationGracePeriodSeconds"] == 90
    assert [mount["name"] for mount in container["volumeMounts"]] == [volume["name"] for volume in pod["volumes"]]
    assert pod["volumes"][-1]["persistentVolumeClaim"] == {"claimName": "disk"}
    place = {variable["name"]: variable.get("value") for variable in container["env"]}
    first = f"job-{jobset['spec']['replicatedJobs'][0]['name']}-0-0.job"
    assert place == {"PLM_COORDINATOR": f"{first}:8476", "PLM_HOSTS": "3", "PLM_HOST": None}
    rules = [rule for rule in job["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    assert {rule["action"]: rule["onExitCodes"]["values"] for rule in rules} == {"Ignore": [130], "FailJob": [1, 2]}
    assert {rule["onExitCodes"]["containerName"] for rule in rules} == {container["name"]}


def test_a_tpu_jobset_has_a_pod_for_each_host_of_the_slice(box):
    _, job, pod, container = parts(box.run(*JOBSET, "--print", "--tpu", "kind", "--topology", "2x4x4", "plm").stdout)
    assert job["completions"] == job["parallelism"] == 8
    assert sorted(pod["nodeSelector"].values()) == ["2x4x4", "kind"]
    assert container["resources"] == {"limits": {"google.com/tpu": 4}}
    assert not container["env"]
