"""Takes the place of `gcloud compute tpus tpu-vm`. A worker is a folder, and its commands are local processes.

Under $STANDIN_CLOUD, ZONE/NAME holds a TPU's `state` and its workers' homes. A file `fail-VERB` makes that verb fail.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

WORKERS = 2
# Whether each flag takes a value.
GLOBAL_FLAGS = {"--project": True, "--quiet": False, "--format": True}
FLAGS = {
    "list": {"--zone": True},
    "create": {
        "--zone": True,
        "--accelerator-type": True,
        "--version": True,
        "--scopes": True,
        "--spot": False,
        "--description": True,
    },
    "delete": {"--zone": True},
    "ssh": {"--zone": True, "--worker": True, "--command": True, "--ssh-flag": True},
    "scp": {"--zone": True, "--worker": True, "--scp-flag": True},
}


def parse(words):
    if words[:3] != ["compute", "tpus", "tpu-vm"] or words[3] not in FLAGS:
        sys.exit(f"unknown command: {words}")
    verb, names, flags = words[3], [], {}
    for word in words[4:]:
        flag, equals, value = word.partition("=")
        if not word.startswith("-"):
            names.append(word)
        elif (GLOBAL_FLAGS | FLAGS[verb]).get(flag) == bool(equals):
            flags[flag] = value
        else:
            sys.exit(f"unknown flag: {word}")
    if len(names) != {"list": 0, "scp": 2}.get(verb, 1) or "--quiet" not in flags:
        sys.exit(f"wrong arguments, or a prompt that nobody answers: {words}")
    return verb, names, flags


def create(tpu, flags):
    if "--version" not in flags:
        sys.exit("--version is required")
    tpu.mkdir(parents=True)
    for worker in range(WORKERS):
        (tpu / str(worker)).mkdir()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        (tpu / "port").write_text(str(probe.getsockname()[1]))
    (tpu / "state").write_text("READY")


def power_off(tpu):
    import contextlib

    import psutil

    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("STANDIN_TPU") == str(tpu):
                process.kill()


def homes(tpu, flags):
    if (tpu / "state").read_text() != "READY":
        sys.exit("the TPU is not ready")
    return [tpu / str(worker) for worker in range(WORKERS if flags.get("--worker") == "all" else 1)]


def ssh(tpu, flags):
    """Runs the command in a session on each worker, and then hangs up on whatever is left in that session."""
    # On a real pod, JAX learns these from the VM's metadata.
    place = {"PLM_COORDINATOR": f"127.0.0.1:{(tpu / 'port').read_text()}", "PLM_HOSTS": str(WORKERS)}
    sessions = [
        subprocess.Popen(
            ["bash", "-c", f"trap 'trap \"\" HUP; kill -HUP 0' EXIT; {flags['--command']}"],
            cwd=home,
            env=os.environ | place | {"HOME": str(home), "PLM_HOST": home.name, "STANDIN_TPU": str(tpu)},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        for home in homes(tpu, flags)
    ]
    statuses = [session.wait() for session in sessions]
    sys.exit(next((status if status > 0 else 255 for status in statuses if status), 0))


def main():
    verb, names, flags = parse(sys.argv[1:])
    cloud = Path(os.environ["STANDIN_CLOUD"])
    with (cloud / "calls.jsonl").open("a") as log:
        log.write(json.dumps({"verb": verb, **flags}) + "\n")
    if (cloud / f"fail-{verb}").exists():
        sys.exit(f"{verb} is unavailable")
    zone = cloud / flags["--zone"]
    if verb == "list":
        if flags["--format"] != "value(name.basename(),state)":
            sys.exit("unknown format")
        for state in sorted(zone.glob("*/state")):
            print(state.parent.name, state.read_text(), sep="\t")
    elif verb == "create":
        create(zone / names[0], flags)
    elif verb == "delete":
        power_off(zone / names[0])
        shutil.rmtree(zone / names[0])
    elif verb == "scp":
        name, path = names[1].split(":")
        for home in homes(zone / name, flags):
            shutil.copy(names[0], home / path)
    else:
        ssh(zone / names[0], flags)


if __name__ == "__main__":
    main()
