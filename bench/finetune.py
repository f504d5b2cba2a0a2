"""Fine-tunes all-MiniLM-L6-v2 here and with transformers' Trainer, with equal settings, and times each whole command.

    python bench/finetune.py DATA --peer PYTHON_WITH_TORCH [--seeds 3] [--task trec]

DATA holds the files named below. Every command of ours starts with no compiled program. Scores are those after the last
step, so neither side chooses a checkpoint on the file that it is scored on. The peer has our allocator setting, and is
timed once more with its batches grouped by length, which is faster but no longer the same random batches.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RATE = 1e-4
CASES = {  # preset, training file, evaluation file, epochs and metric
    "trec": ("classify", "trec/TREC.train.all", "trec/TREC.test.all", 2, "accuracy"),
    "mrpc": ("classify", "glue/MRPC/train.tsv", "glue/MRPC/dev.tsv", 3, "accuracy"),
    "sts-b": ("regress", "glue/STS-B/train.tsv", "glue/STS-B/dev.tsv", 3, "pearson"),
    "wnut-17": ("tag", "wnut17/wnut17train.conll", "wnut17/emerging.dev.conll", 3, "f1"),
    "reviews": ("classify", "chnsenticorp/test.tsv", "chnsenticorp/dev.tsv", 2, "accuracy"),
}


def sizes(task):
    return {"batch_size": 32, "seq_len": 512 if task == "reviews" else 128}


def timed(command, **options):
    start = time.perf_counter()
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if result.returncode:
        sys.exit(result.stderr)
    return time.perf_counter() - start, result.stdout


def ours(task, data, seed):
    preset, train, held_out, epochs, metric = CASES[task]
    with tempfile.TemporaryDirectory() as scratch:
        settings = sizes(task) | {"init": MODEL, "epochs": epochs, "seed": seed, "out": f"{scratch}/run"}
        settings |= {"optimizer.lr": RATE, "data.train": data / train, "data.eval": data / held_out}
        settings |= {"eval.every": 10**6, "data.encoding": "latin-1" if task == "trec" else "utf-8"}
        command = [Path(sys.executable).with_name("plm"), "train", preset, *(f"{k}={v}" for k, v in settings.items())]
        seconds, _ = timed(command, env=os.environ | {"PLM_CACHE": scratch})
        last = Path(scratch, "run/metrics.jsonl").read_text().splitlines()[-1]
    return report("plm-jax", task, seconds, json.loads(last)[f"eval/{metric}"])


def peer(python, task, data, seed, precision, grouped=False):
    _, train, held_out, epochs, metric = CASES[task]
    with tempfile.TemporaryDirectory() as scratch:
        settings = sizes(task) | {
            "model": MODEL,
            "task": task,
            "epochs": epochs,
            "seed": seed,
            "out": scratch,
            "lr": RATE,
        }
        settings |= {"train": str(data / train), "eval": str(data / held_out)}
        settings |= {"precision": precision, "grouped": grouped}
        seconds, output = timed([python, Path(__file__).with_name("trainer_peer.py"), json.dumps(settings)])
    side = f"Trainer, {precision}" + ", grouped" * grouped
    return report(side, task, seconds, json.loads(output.splitlines()[-1])[metric])


def report(side, task, seconds, score):
    print(f"{task}, {side}: {score:.4f} in {seconds:.1f} s", file=sys.stderr)
    return seconds, score


def summary(runs):
    scores = [100 * score for _, score in runs]
    spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    return statistics.median(seconds for seconds, _ in runs), f"{statistics.mean(scores):.1f}{spread}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer", default=sys.executable, help="a Python that has torch, transformers and accelerate")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="bfloat16", help="the peer's")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--task", choices=list(CASES), action="append", help="only this one")
    options = parser.parse_args()
    print("| Task | plm-jax | Trainer | plm-jax, s | Trainer, s | Ratio | Trainer grouped, s | Ratio |")
    print("|---" * 8 + "|")
    for task in options.task or CASES:
        runs = [
            (ours(task, options.data, seed), peer(options.peer, task, options.data, seed, options.precision))
            for seed in range(options.seeds)
        ]
        (own, own_score), (theirs, their_score) = map(summary, zip(*runs, strict=True))
        grouped, _ = peer(options.peer, task, options.data, 0, options.precision, grouped=True)
        times = f"{own:.0f} | {theirs:.0f} | {theirs / own:.2f} | {grouped:.0f} | {grouped / own:.2f}"
        print(f"| {task}, {CASES[task][-1]} | {own_score} | {their_score} | {times} |", flush=True)


if __name__ == "__main__":
    main()
