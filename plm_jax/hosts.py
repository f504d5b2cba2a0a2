"""The processes of one job: finding each other, exchanging small values, and failing together.

Every host runs the same program, and so reaches the same exchanges in the same order. They go through JAX's
coordinator, where a wait can last for hours. A lone process neither imports JAX here nor opens a port.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import json
import os
import re
import socket
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from plm_jax.bucket import is_outage, is_remote
from plm_jax.errors import OutageError, TrainingError, UserError
from plm_jax.files import PARTIAL, write_bytes
from plm_jax.signals import interrupting, postponed

_HEARTBEAT_SECONDS = 40
_JOINING_SECONDS = 900  # a cluster may start its hosts minutes apart
_LONGEST_WAIT_SECONDS = 7 * 86_400
_FAILURE_SECONDS = 10  # that a failed host waits for the others to hear of it
_FAILURES = {kind.__name__: kind for kind in (UserError, KeyboardInterrupt, OutageError, TrainingError)}
_PEER_IS_GONE = re.compile(r"Gloo|NCCL|[Cc]oordination ?[Ss]ervice|[Bb]arrier|heartbeat")


@dataclasses.dataclass
class _Job:
    index: int = 0
    count: int = 1
    client: Any = None
    turns: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    shared_failure: BaseException | None = None
    is_stranded: bool = False


_job = _Job()


def index() -> int:
    return _job.index


def count() -> int:
    return _job.count


def is_lead() -> bool:
    """The lead prints, logs and writes whatever is written once."""
    return _job.index == 0


def is_stranded() -> bool:
    """Whether this host failed and the others did not hear of it. They stop only once this process is gone."""
    return _job.is_stranded


def strand() -> None:
    """For a failure after which the hosts cannot meet again."""
    _job.is_stranded = _job.count > 1


@functools.cache
def join() -> None:
    """Call it before JAX is used. A program that has called `jax.distributed.initialize` keeps its own job."""
    if "jax" not in sys.modules and _joining_options(os.environ) is None:
        return
    import jax
    from jax._src.distributed import global_state

    if not jax.distributed.is_initialized() and (options := _joining_options(os.environ)) is not None:
        # It would swallow SIGTERM even where nothing asks it for the agreed step. The loop has its own vote.
        jax.config.update("jax_enable_preemption_service", False)
        options |= {"heartbeat_timeout_seconds": _HEARTBEAT_SECONDS, "initialization_timeout": _JOINING_SECONDS}
        _initialize(options)
    if jax.distributed.is_initialized():
        _job.index, _job.count, _job.client = jax.process_index(), jax.process_count(), global_state.client


def _initialize(options: dict[str, Any]) -> None:
    import jax

    notice = "Waiting for the job's other hosts. To run alone, set PLM_HOSTS=1."
    (timer := threading.Timer(_HEARTBEAT_SECONDS, print, [notice], {"file": sys.stderr})).start()
    try:
        jax.distributed.initialize(**options)
    except jax.errors.JaxRuntimeError as error:
        raise OutageError(f"The job's hosts did not all join: {str(error)[:300]}") from None
    except (ImportError, RuntimeError, ValueError) as error:
        raise UserError(
            f"The job's hosts cannot be found: {error}\nSet PLM_COORDINATOR, PLM_HOSTS and PLM_HOST, or PLM_HOSTS=1."
        ) from None
    finally:
        timer.cancel()


def _joining_options(environment: Mapping[str, str]) -> dict[str, Any] | None:
    """None for a lone process, and nothing where JAX can find the others."""
    address, hosts, host = (environment.get(f"PLM_{name}", "") for name in ("COORDINATOR", "HOSTS", "HOST"))
    if hosts == "1" or (not hosts and "SLURM_PTY_PORT" in environment):  # of `srun --pty`, one task has the terminal
        return None
    if not (address or hosts or host):
        tasks = (environment.get(name, "1") for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"))
        return {} if any(number != "1" for number in tasks) or _is_tpu_pod(environment) else None
    if not (re.fullmatch(r".+:\d+", address) and hosts.isdecimal() and host.isdecimal() and int(host) < int(hosts)):
        raise UserError(
            f"PLM_COORDINATOR={address} PLM_HOSTS={hosts} PLM_HOST={host} is not a place in a job. Set the first "
            "host's ADDRESS:PORT, the number of hosts, and this host's number from 0; or none of the three."
        )
    return {
        "coordinator_address": address,
        "num_processes": int(hosts),
        "process_id": int(host),
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": address if address.startswith(("127.", "localhost:", "[::1]")) else None,
    }


def _is_tpu_pod(environment: Mapping[str, str]) -> bool:
    if environment.get("JAX_PLATFORMS") == "cpu" or not importlib.util.find_spec("libtpu"):
        return False
    from jax._src.clusters import GceTpuCluster, GkeTpuCluster

    cluster = next((cluster for cluster in (GkeTpuCluster, GceTpuCluster) if cluster.is_env_present()), None)
    return cluster is not None and cluster.get_process_count() > 1


def exchange[Value](value: Value) -> list[Value]:
    """Every host's value, through JSON. If a host failed on its way here, all raise its error."""
    if _job.count == 1:
        return [value]
    with postponed():  # a host that broke off here would go on to an exchange that the others, failing, never reach
        messages = _messages({"value": value}, _LONGEST_WAIT_SECONDS)
        if failure := _failure_among(messages):
            raise failure
    return [message["value"] for message in messages]


def wait() -> None:
    exchange(None)


def on_lead[Value](function: Callable[[], Value]) -> Value:
    """The others wait, and get the result."""
    result: Any = function() if is_lead() else None
    return exchange(result)[0]


def own_share[Value](items: Sequence[Value]) -> Sequence[Value]:
    return items[_job.index :: _job.count]


def all_see(folder: Path) -> bool:
    """Whether what the lead writes there reaches every host."""
    if _job.count == 1 or is_remote(folder):
        return all(exchange(True))

    def mark() -> str:
        name = f"{PARTIAL}{uuid.uuid4().hex}"
        with contextlib.suppress(OSError):  # then no host sees it
            write_bytes(folder / name, b"?")
        return name

    marker = folder / on_lead(mark)
    seen = exchange(marker.exists())
    if is_lead() and seen[0]:
        marker.unlink()
    return all(seen)


def require_same(facts: dict[str, Any], remedy: str) -> None:
    """Hosts that differ would hang, or train on other batches than the config says."""
    first, *others = exchange(facts)
    for number, theirs in enumerate(others, 1):
        if key := next((key for key in first | theirs if first.get(key) != theirs.get(key)), None):
            raise UserError(f"{key} is {first.get(key)} on host 0 and {theirs.get(key)} on host {number}. {remedy}")


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Joins the job. The block ends on all hosts or fails on all, with one error."""
    join()
    with interrupting():
        try:
            yield
            wait()
        except (Exception, KeyboardInterrupt) as error:
            cut_short = error.__context__ if isinstance(error, KeyboardInterrupt) else None
            if _job.shared_failure and _job.shared_failure in (error, cut_short):
                raise
            raise (_spread(error) if _job.count > 1 else as_outage(error) or error) from error.__cause__


def as_outage(error: BaseException) -> OutageError | None:
    """JAX and its libraries have no type of error for that."""
    if isinstance(error, OutageError):
        return error
    if is_outage(error):
        return OutageError(f"The bucket stopped answering ({str(error)[:200]}). The same command resumes.")
    is_devices = type(error).__name__ == "JaxRuntimeError" and "RESOURCE_EXHAUSTED" not in str(error)
    if _job.count == 1 or isinstance(error, UserError | TrainingError):
        return None
    if is_devices or _PEER_IS_GONE.search(str(error)):
        return OutageError(f"Another host failed or stopped answering ({str(error)[:200]}). Launch the job again.")
    return None


def _spread(error: BaseException) -> BaseException:
    """Tells the other hosts at their next exchange. If they are waiting on the devices instead, none comes."""
    was_stranded, _job.is_stranded = _job.is_stranded, True
    if (lost := as_outage(error)) or was_stranded:
        return lost or error
    kind = next((name for name, kind in _FAILURES.items() if isinstance(error, kind)), "TrainingError")
    try:
        messages = _messages({"failure": [kind, str(error)], "name": socket.gethostname()}, _FAILURE_SECONDS)
    except Exception:  # the coordinator's time-out
        return error
    _job.is_stranded = False
    failure = _failure_among(messages)
    is_ours = isinstance(error, (*_FAILURES.values(), OSError))
    _job.shared_failure = failure if failure and is_ours else error  # a bug keeps its traceback
    return _job.shared_failure


def _failure_among(messages: list[dict[str, Any]]) -> BaseException | None:
    failed = [number for number, message in enumerate(messages) if "failure" in message]
    if not failed:
        return None
    kind, text = messages[failed[0]]["failure"]
    where = f"On host {failed[0]} ({messages[failed[0]]['name']}): " if failed[0] else ""
    _job.shared_failure = _FAILURES[kind](where + text)
    return _job.shared_failure


def _messages(message: dict[str, Any], seconds: int) -> list[dict[str, Any]]:
    folder = f"plm/{next(_job.turns)}"
    _job.client.key_value_set(f"{folder}/{_job.index:06}", json.dumps(message))
    _job.client.wait_at_barrier(folder, seconds * 1000)
    return [json.loads(text) for _, text in sorted(_job.client.key_value_dir_get(f"{folder}/"))]
