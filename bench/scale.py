"""Time to the first step, time to resume, and heap, with a small token store and with one of billions of tokens.

    python bench/scale.py TEXT [--tokens 2e9]

The large store repeats the small one's tokens, in 256 shards of real files.
"""

import argparse
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from plm_jax.data.store import Store
from plm_jax.files import write_record

PLM = Path(sys.executable).with_name("plm")
SETTINGS = "fast", "model.size=tiny", "log.every=1", "data.held_out_mb=0.05"
SHARDS = 256


def enlarge(small, large, tokens):
    shutil.copytree(small, large, ignore=shutil.ignore_patterns("train-*"))
    store, names = Store(small), [f"train-{number:05}" for number in range(SHARDS)]
    for number, name in enumerate(names):
        shard = store.train[number % len(store.train)]
        copies = max(1, round(tokens / SHARDS / len(shard.tokens)))
        (large / name).mkdir()
        np.tile(shard.tokens, copies).tofile(large / name / "tokens.bin")
        (shard.counts() * copies).tofile(large / name / "counts.bin")
        for kind in "sentences", "documents":
            ends = getattr(shard, kind)[1:] + len(shard.tokens) * np.arange(copies)[:, None]
            np.append(0, ends).tofile(large / name / f"{kind}.bin")
        sizes = {kind: shard.record[kind] * copies for kind in ("tokens", "sentences", "documents")}
        write_record(large / name / "shard.json", shard.record | sizes)
    write_record(large / "store.json", store.record | {"train": names})


def prepare(source):
    start = time.perf_counter()
    store = subprocess.check_output([PLM, "prepare", *SETTINGS, f"data.train={source}"], stderr=subprocess.DEVNULL)
    return Path(store.decode().strip()), time.perf_counter() - start


def train(store, run, first):
    """Seconds until step `first` is logged, and the heap 100 steps later. Returns also the step at which it stopped."""

    def last_step():
        lines = (run / "metrics.jsonl").read_text().split("\n")[:-1] if (run / "metrics.jsonl").exists() else []
        return json.loads(lines[-1])["step"] if lines else 0

    def wait_for(step):
        while last_step() < step:
            assert process.poll() is None
            time.sleep(0.02)

    start = time.perf_counter()
    process = subprocess.Popen(
        [PLM, "train", *SETTINGS, f"data.train={store}", f"out={run}"], stderr=subprocess.DEVNULL
    )
    wait_for(first)
    seconds = time.perf_counter() - start
    wait_for(first + 100)
    memory = psutil.Process(process.pid).memory_info()
    process.send_signal(signal.SIGTERM)
    process.wait()
    return seconds, (memory.rss - memory.shared) / 1e6, last_step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--tokens", type=float, default=2e9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        small, _ = prepare(options.text)
        enlarge(small, large := Path(folder, "large"), options.tokens)
        print(f"indexing the large store: {prepare(large)[1]:.1f} s")
        train(small, Path(folder, "compiling"), 1)
        for name, store in ("small", small), ("large", large):
            first, heap, stopped = train(store, Path(folder, f"{name}-run"), 1)
            resumed, later_heap, _ = train(store, Path(folder, f"{name}-run"), stopped + 1)
            tokens = sum(shard.record["tokens"] for shard in Store(store).train)
            times = f"first step {first:.1f} s, resumed {resumed:.1f} s"
            print(f"{tokens:>14,} tokens: {times}, heap {heap:.0f} and {later_heap:.0f} MB")


if __name__ == "__main__":
    main()
