"""Which method to use: each pre-trains for the same time on the same text, and is then fine-tuned on three tasks.

    python bench/methods.py DATA OUT [--minutes 20] [--seeds 3] [METHOD ...]

DATA holds enwiki/ and the tasks' files below. The method `none` is the encoder after a single step. Scores are those
after the last step, so no checkpoint is chosen on the file that it is scored on. The same command again resumes.
"""

import argparse
import json
import sys
from pathlib import Path

from finetune import timed

from plm_jax.metrics import logged_rows

METHODS = "mlm", "bert", "structbert", "electra", "gpt", "elmo", "none"
SHARED = {"model.size": "mini", "batch_size": 16, "seq_len": 128, "tokenizer.vocab_size": 8192}
OWN = {
    "elmo": {"tokenizer.vocab_size": 20_000, "objective.samples": 2048},
    "none": {"objective.name": "mlm", "optimizer.lr": 1e-9},
}
TASKS = {  # preset, training file, evaluation file or share, metric and encoding
    "TREC": ("classify", "trec/TREC.train.all", "trec/TREC.test.all", "accuracy", "latin-1"),
    "CR": ("classify", "cr/custrev.all", 0.3, "accuracy", "utf-8"),
    "POS": ("tag", "ud_ewt/en_ewt-ud-dev.conllu.gz", "ud_ewt/en_ewt-ud-test.conllu.gz", "accuracy", "utf-8"),
}


def train(preset, settings):
    timed([Path(sys.executable).with_name("plm"), "train", preset, *(f"{k}={v}" for k, v in settings.items())])


def pre_train(options, method):
    run = options.out / method / "pre-trained"
    settings = {"objective.name": method, "eval.every": 10**6, "data.train": options.data / "enwiki", "out": run}
    length = {"steps": 1} if method == "none" else {"time": f"{options.minutes}m"}
    train("fast", SHARED | settings | length | OWN.get(method, {}))
    return run


def row(options, method, run):
    cells = [f"`{method}`", f"{list(logged_rows(run))[-1]['step']:,}"]
    for name, (preset, training, held_out, metric, encoding) in TASKS.items():
        files = {"data.train": options.data / training, "data.encoding": encoding}
        files |= {"data.eval": options.data / held_out} if isinstance(held_out, str) else {"data.held_out": held_out}
        settings = {"init": run, "seeds": options.seeds, "epochs": 2, "eval.every": 10**6, "out": run.with_name(name)}
        train(preset, files | settings)
        summary = json.loads((run.with_name(name) / "seeds.json").read_text())
        cells.append(f"{100 * summary['mean'][metric]:.1f} ± {100 * summary['std'][metric]:.1f}")
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("methods", nargs="*", choices=METHODS, metavar="METHOD")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 11))
    options = parser.parse_args()
    # Only pre-training needs a quiet machine, so all of it comes first.
    runs = {method: pre_train(options, method) for method in options.methods or METHODS}
    print(f"| Method | Steps | {' | '.join(TASKS)} |\n" + "|---" * (2 + len(TASKS)) + "|")
    for method, run in runs.items():
        print(f"| {' | '.join(row(options, method, run))} |", flush=True)


if __name__ == "__main__":
    main()
