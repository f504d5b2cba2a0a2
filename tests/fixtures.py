"""The environment and the fixtures that tests/ and cluster/ share."""

import os
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from support import TASKS, make_documents, make_paraphrases, make_records, write_jsonl

# Set before any import of JAX. Worker processes inherit the folder, and so share compiled programs.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="plm-tests-")
    os.environ["PLM_CACHE"] = _cache.name
else:  # the workers fill the cores, and XLA's own threads would only wait for each other
    os.environ["PJRT_NPROC"] = "1"
os.environ["STANDIN_ROOT"] = str(Path(os.environ["PLM_CACHE"], "buckets"))
os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(__file__).parents[1] / name) for name in ("", "tests/standin"))
os.environ["JAX_PLATFORMS"] = "cpu"
# Compiling takes most of the tests' time, and half as long without LLVM's optimizer. Parity checks run with it.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
os.environ["HF_HUB_OFFLINE"] = "1"  # published models belong to the parity checks

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def runtime():
    from plm_jax.hardware import cache_compiled_programs

    cache_compiled_programs()


@pytest.fixture
def bucket():
    """An empty one, on the stand-in."""
    from plm_jax.bucket import locate

    Path(os.environ["STANDIN_ROOT"], name := uuid.uuid4().hex).mkdir(parents=True)
    return locate(f"standin://{name}")


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "corpus.txt"
    path.write_text("\n\n".join(make_documents(600)), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    records = {task: make_records(task, 600) for task in TASKS} | {"sase": make_paraphrases(600)}
    return {task: write_jsonl(folder / f"{task}.jsonl", own) for task, own in records.items()}


@pytest.fixture(scope="session")
def small(text):
    """Overrides for a model that trains in seconds."""
    return {
        "data.train": str(text),
        "data.held_out": 0.1,
        "tokenizer.vocab_size": 400,
        "model.layers": 2,
        "model.width": 32,
        "model.heads": 2,
        "model.dropout": 0.1,
        "hardware.precision": "float32",
        "seq_len": 32,
        "batch_size": 12,
        "steps": 6,
        "log.every": 1,
    }


@pytest.fixture(scope="session")
def trained(small, tmp_path_factory):
    """A finished run that tests only read."""
    import plm_jax

    changes = {"steps": 400, "optimizer.lr": 0.002, "model.dropout": 0, "log.every": 10, "checkpoint.every": 100}
    changes["optimizer.fit_rates"] = False  # tests measure gains over this model, so its rates are fixed
    return plm_jax.train("fast", **small | changes, out=tmp_path_factory.mktemp("trained") / "run")
