"""Runs `plm self-train` on four tasks with all-MiniLM-L6-v2, and prints each one's test accuracies over the seeds.

    python bench/self_training.py DATA OUT [--task cr] [KEY=VALUE ...]

DATA holds the files named below. SST-2's dev file is its test. CR has no split, so its test is a third that follows
from the texts. Validation examples come from the training files. The same command again resumes.
"""

import argparse
import json
import statistics
import subprocess
import sys
import zlib
from pathlib import Path

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TASKS = {  # for training, and the test
    "sst2": ("glue/SST-2/train.tsv.gz", "glue/SST-2/dev.tsv"),
    "sst5": ("sst5/stsa.fine.train", "sst5/stsa.fine.test"),
    "cr": ("cr/custrev.all", None),
    "trec": ("trec/TREC.train.all", "trec/TREC.test.all"),
}


def files(task, data, out):
    train, test = TASKS[task]
    if test:
        return data / train, data / test
    lines = [line for line in (data / train).read_text("latin-1").splitlines() if line[2:].strip()]
    for name, is_test in ("train", False), ("test", True):
        own = (line for line in lines if (zlib.crc32(line[2:].strip().encode()) % 3 == 0) == is_test)
        (out / f"{task}-{name}.txt").write_text("\n".join(own), "latin-1")
    return out / f"{task}-train.txt", out / f"{task}-test.txt"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--task", action="append", choices=TASKS)
    parser.add_argument("--preset", default="sentaugment")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    options.out.mkdir(exist_ok=True)
    gains = []
    for task in options.task or TASKS:
        train, test = files(task, options.data, options.out)
        settings = {"init": MODEL, "data.train": train, "data.test": test, "data.bank": options.data / "sentence_bank"}
        settings |= {"data.encoding": "utf-8" if task == "sst2" else "latin-1", "out": options.out / task}
        settings |= {"optimizer.lr": 2e-4} if task == "trec" else {}  # at the usual rate its teacher does not converge
        words = [options.preset, *(f"{key}={value}" for key, value in settings.items()), *options.overrides]
        subprocess.run([Path(sys.executable).with_name("plm"), "self-train", *words], check=True, stdout=sys.stderr)
        scores = json.loads((options.out / task / "self-training.json").read_text())["scores"]
        tests = {model: [round(100 * score, 1) for score in own["test"]] for model, own in scores.items()}
        gains.append(statistics.mean(tests["student"]) - statistics.mean(tests.get("baseline", tests["teacher"])))
        print(task, tests, f"gain {gains[-1]:+.1f}", flush=True)
    print(f"mean gain {statistics.mean(gains):+.1f}")
