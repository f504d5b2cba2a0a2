"""Kills a run of two processes at random moments, every other one during a save, and compares it with an unbroken one.

python bench/survival.py TEXT [--kills 20]
"""

import argparse
import contextlib
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

LAUNCH = Path(__file__).parents[1] / "launch/local.sh"
PLM = Path(sys.executable).with_name("plm")
SETTINGS = "model.size=tiny", "tokenizer.vocab_size=2000", "batch_size=8", "seq_len=64", "model.dropout=0.1"
EVERY = 10


def launch(text, run, steps):
    own = f"data.train={text}", f"out={run}", f"steps={steps}", f"checkpoint.every={EVERY}", "data.held_out_mb=0.02"
    command = [LAUNCH, PLM, "train", "fast", *SETTINGS, *own, "hardware.fsdp=2", "log.every=1"]
    return subprocess.Popen(command, stderr=subprocess.DEVNULL)


def is_host(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return "PLM_HOST" in process.environ()


def kill_one(job, run, rng, step, during_save):
    """Soon after that step; or without one, during start-up. Returns whether a save was under way."""

    def saving():
        return {path for path in run.glob("checkpoints/*") if not path.name.isdigit()}

    def log():
        path = run / "metrics.jsonl"
        return (path.stat().st_mtime_ns, path.read_text().count("\n")) if path.exists() else (0, 0)

    earlier = log()
    while step and (log() == earlier or log()[1] < step):
        time.sleep(0.005)
    time.sleep(rng.uniform(0, 0.2) if step else rng.uniform(0.5, 5))
    while during_save and not saving():
        assert job.poll() is None, "the run ended before its last kill"
        time.sleep(0.002)
    time.sleep(during_save * rng.uniform(0, 0.1))
    rng.choice([each for each in psutil.Process(job.pid).children() if is_host(each)]).kill()
    job.wait()
    return bool(saving())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--kills", type=int, default=20)
    options, rng = parser.parse_args(), random.Random(0)
    steps = 12 * options.kills + 6 * EVERY
    with tempfile.TemporaryDirectory() as folder:
        unbroken, run = Path(folder, "unbroken"), Path(folder, "run")
        assert launch(options.text, unbroken, steps).wait() == 0
        for number, step in enumerate(sorted(rng.sample(range(1, steps - 6 * EVERY), options.kills))):
            step *= number % 6 != 0
            unfinished = kill_one(launch(options.text, run, steps), run, rng, step, during_save=number % 2)
            saved = max((int(path.name) for path in run.glob("checkpoints/*") if path.name.isdigit()), default=0)
            print(
                f"kill {number + 1}: step {saved} is saved" + ", and a later save is unfinished" * unfinished,
                flush=True,
            )
        assert launch(options.text, run, steps).wait() == 0

        from plm_jax.saved import open_saved

        found, expected = open_saved(run).weights(), open_saved(unbroken).weights()
        print("largest difference of a weight:", max(abs(found[name] - expected[name]).max() for name in expected))


if __name__ == "__main__":
    main()
