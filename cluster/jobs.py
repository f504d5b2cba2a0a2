"""Jobs of real processes on loopback, each of which a test can signal or treat differently."""

import os
import re
import socket
import subprocess
import tempfile
import time

from plm_jax.bucket import locate
from plm_jax.checkpoint import saved_steps

from support import PLM


class Job:
    def __init__(self, *words, devices=1, each=({}, {}), program=PLM):
        """`each` has, for every host, any more `words`, `env` and `cwd`."""
        with socket.create_server(("127.0.0.1", 0)) as server:
            place = {"PLM_COORDINATOR": f"127.0.0.1:{server.getsockname()[1]}", "PLM_HOSTS": str(len(each))}
        self._streams = [[tempfile.TemporaryFile("w+") for _ in range(2)] for _ in each]  # noqa: SIM115
        self.hosts = [
            subprocess.Popen(
                [program, *map(str, words), *own.get("words", ())],
                env=os.environ
                | place
                | {"PLM_HOST": str(host), "JAX_NUM_CPU_DEVICES": str(devices)}
                | own.get("env", {}),
                cwd=own.get("cwd"),
                stdout=out,
                stderr=errors,
            )
            for host, (own, (out, errors)) in enumerate(zip(each, self._streams, strict=True))
        ]

    def wait_for(self, condition):
        while not condition():
            assert all(host.poll() is None for host in self.hosts), self.finish().errors
            time.sleep(0.002)

    def finish(self):
        try:
            self.statuses = [host.wait(timeout=400) for host in self.hosts]
        finally:
            for host in self.hosts:
                host.kill()
        for stream in (stream for pair in self._streams for stream in pair):
            stream.seek(0)
        self.output, self.errors = ([pair[index].read() for pair in self._streams] for index in (0, 1))
        self.printed = [re.sub(r"\[Gloo\].*\n", "", text) for text in self.output]  # by a program of our own
        return self

    def succeed(self):
        assert set(self.finish().statuses) == {0}, "\n".join(self.errors)
        return self


def saved(run, step):
    return lambda: max(saved_steps(locate(run) / "checkpoints"), default=0) >= step
