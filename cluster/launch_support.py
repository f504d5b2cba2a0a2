"""A place to run the launch scripts in, from which no real cloud command can be reached."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

HERE = Path(__file__).parent
LAUNCH = HERE.parent / "launch"
TOOLS = "awk bash cat cksum cut dirname env flock grep gzip ln mkdir mktemp realpath rm sed seq setsid sh sleep tail"
TOOLS += " tar tee touch tr true"
AWKWARD = [
    "two  spaces ",
    "it's",
    '"quoted"',
    "$(touch expanded)",
    "`touch expanded`",
    "$HOME $$ $(PLM_HOST) ${PATH}",
    "line\nbreak\n",
    "\t\r\x1b\x7f\x85\u2028\u2029",
    "MANIFEST",
    "data.train=中文/语料 🙂",
    "model={a: 1}",
    "back\\slash \\n & ; | > # ! %j",
    "*",
    "~",
    ":",
    "",
    "--help",
    "null",
]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Sandbox:
    """A working folder whose PATH holds only ordinary tools and stand-ins."""

    def __init__(self, folder):
        self.folder, self.bin, self.records = folder, folder / "bin", folder / "records"
        self.bin.mkdir()
        self.records.mkdir()
        self.link(*TOOLS.split())
        self.program("python3", f'exec {shlex.quote(sys.executable)} "$@"')
        self.python_program("plm", HERE / "launch_fake_plm.py")
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("SLURM", "SBATCH", "CUDA"))}
        self.environment = inherited | {
            "PATH": str(self.bin),
            "XDG_CACHE_HOME": str(folder / "cache"),
            "FAKE_PLM": str(self.records),
        }
        self.plan([0], [0])

    def link(self, *names):
        for name in names:
            (self.bin / name).symlink_to(shutil.which(name))

    def program(self, name, script):
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def python_program(self, name, path):
        self.program(name, f'exec {shlex.join([sys.executable, str(path)])} "$@"')

    def plan(self, *hosts):
        """For each host, how the fake `plm` ends at each attempt. The last entry repeats."""
        (self.records / "plan.json").write_text(json.dumps(hosts))

    def calls(self, host="*"):
        return [json.loads(path.read_text()) for path in sorted(self.records.glob(f"call-{host}-*.json"))]

    def wait_for_calls(self, count):
        wait_for(lambda: len(self.calls()) >= count)

    def saved(self):
        """The signals received by each host that had time to save."""
        return [json.loads(path.read_text()) for path in sorted(self.records.glob("saved-*"))]

    def release(self):
        (self.records / "release").touch()

    def start(self, script, *words, **options):
        command = [LAUNCH / script, *map(str, words)]
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, start_new_session=True, **options)

    def run(self, script, *words, status=0):
        process = self.start(script, *words, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, errors = (stream.decode() for stream in process.communicate(timeout=200))
        assert process.returncode == status, output + errors
        return subprocess.CompletedProcess(process.args, status, output, errors)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("FAKE_PLM") == str(self.records):
                    process.kill()
