"""Times every kind of work beside its peer, prints one table, and saves it with a description of the machine.

    python bench/table.py DATA --peer PYTHON_WITH_TORCH [--out FILE] [ROW ...]

DATA holds enwiki/, sentence_bank/, trec/, glue/, sgd/ and wn18rr/. All rows take about two hours on two cores, and
`recipe` half of that. Each measurement has a process to itself, and nothing else should run meanwhile.
"""

import argparse
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import data
import finetune
import step
from finetune import timed

from plm_jax.data.readers import list_files, read_documents
from plm_jax.metrics import logged_rows
from plm_jax.settings import Source

HERE, PLM = Path(__file__).parent, Path(sys.executable).with_name("plm")
MINI = {"model.size": "mini", "batch_size": 32, "seq_len": 128, "tokenizer.vocab_size": 8192}
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def train(options, preset, **settings):
    """The seconds of the whole command, and its log. Calls share a cache, unless `cache` names another."""
    out, cache = Path(tempfile.mkdtemp(dir=options.scratch)), settings.pop("cache", "cache")
    settings = MINI | {"data.train": options.data / "enwiki", "out": out} | settings
    command = [PLM, "train", preset, *(f"{key}={value}" for key, value in settings.items())]
    return timed(command, env=os.environ | {"PLM_CACHE": str(options.scratch / cache)})[0], list(logged_rows(out))


def median(rows, figure):
    return statistics.median(row[figure] for row in rows[len(rows) // 2 :])


def rates(work, ours, theirs, target, unit="tokens/s"):
    return work, f"{ours:,.0f} {unit}", f"{theirs:,.0f} {unit}", f"{ours / theirs:.2f}", target


def times(work, ours, theirs, target):
    return work, f"{ours:,.1f} s", f"{theirs:,.1f} s", f"{theirs / ours:.2f}", target


def recipe(options):
    """`fast` gets ever more time until it reaches the loss. transformers' time is ours, scaled by the steps' speeds."""
    rare = {"eval.every": 10**6}
    classic, rows = train(options, "roberta", time=f"{options.minutes}m", **rare, **{"optimizer.lr": 1e-3})
    for share in 16, 12, 8, 6, 4, 2, 1:
        seconds, own = train(options, "fast", time=f"{options.minutes / share:.2f}m", **rare)
        if own[-1]["eval/loss"] <= rows[-1]["eval/loss"]:
            case = step.CASES["mini"] | {"method": "roberta", "vocabulary": MINI["tokenizer.vocab_size"]}
            slower = median(rows, "tokens_per_second") / step.best_peer(options.peer, case, None)[0]
            work = f"To a held-out loss of {rows[-1]['eval/loss']:.2f}, against the classic recipe"
            return [
                times(f"{work} here", seconds, classic, 6),
                times(f"{work} on transformers", seconds, classic * slower, 20),
            ]
    sys.exit("fast did not reach the classic recipe's loss")


def one_step(options, work, target, **case):
    ours = step.measure(sys.executable, "ours", **case, precision="auto")
    return rates(work, ours, step.best_peer(options.peer, case, None)[0], target)


def masked_steps(options):
    base = step.CASES["base"] | {"method": "roberta"}
    yield one_step(options, "Masked-token step, 4×256", 4, **step.CASES["mini"], method="roberta")
    yield one_step(options, "Masked-token step, base, length 128", 2, **base)
    yield one_step(options, "Masked-token step, base, length 512", 2, **base | {"rows": 2, "length": 512})


def other_steps(options):
    """Pairs are packed, so our side of that row is a real run, and counts no padding."""
    _, rows = train(options, "bert", steps=100, phases=[])
    case = step.CASES["mini"] | {"method": "bert", "vocabulary": MINI["tokenizer.vocab_size"]}
    yield rates(
        "BERT pairs, 4×256", median(rows, "tokens_per_second"), step.best_peer(options.peer, case, None)[0], 2.5
    )
    for method in "electra", "gpt":
        yield one_step(options, f"{method.upper()} step, 4×256", 2.5, **step.CASES["mini"], method=method)


def fine_tuning(options):
    for task, texts in ("trec", "short texts"), ("mrpc", "pairs of sentences"):
        ours = finetune.ours(task, options.data, 0)[0]
        theirs = min(finetune.peer(options.peer, task, options.data, 0, "bfloat16", by)[0] for by in (False, True))
        yield times(f"Fine-tuning, the whole command, {texts}", ours, theirs, 2)


def embedding(options):
    """Every side runs in float32, which is the default of each."""
    speeds = {}
    for side, python in ("ours", sys.executable), ("peer", options.peer), ("onnx", options.peer):
        command = [python, HERE / "embed.py", options.data / "sentence_bank", "--peer", python, "--side", side]
        figures = json.loads(timed([*command, "--count", 10_000])[1].partition(" ")[2])
        print(side, figures, file=sys.stderr)
        speeds[side] = max(value for name, value in figures.items() if name.startswith("sentences/s"))
    yield rates("Embedding 10,000 texts", speeds.pop("ours"), max(speeds.values()), 1.5, "texts/s")


def cold_start(options):
    """The model is on the disk. Each side has run once before, so ours has its compiled program."""
    (file := options.scratch / "one.txt").write_text("A quiet, funny and moving film.\n")
    code = f"from transformers import pipeline; print(pipeline('text-classification', {CLASSIFIER!r})(input()))"
    commands = [PLM, "predict", CLASSIFIER, file], [options.peer, "-c", code]
    seconds = [statistics.median([timed(own, input=file.read_text())[0] for _ in range(4)][1:]) for own in commands]
    yield times("Predicting one text from a cold start", *seconds, 1)


def raw_text(options):
    source = Source(path=str(options.data / "enwiki"))
    documents = [document for file in list_files(source) for document in read_documents(file, source)[1]]
    data.write_copies(documents, folder := options.scratch / "tenfold", 10)
    size = sum(len(gzip.decompress(path.read_bytes())) for path in folder.iterdir()) / 1e6
    ours, _ = train(options, "fast", steps=1, cache="empty", **{"data.train": folder, "data.held_out": 0})
    theirs, _ = timed([options.peer, HERE / "datasets_peer.py", folder, options.scratch / "datasets"])
    yield times(f"{size:,.0f} MB of raw text to the first step", ours, theirs, 2)


def objectives(options):
    """Shares of the masked-token run's FLOP rate, all in real runs of `fast`."""
    graph = {
        "data.train": options.data / "wn18rr/train.tsv.gz",
        "data.entities": options.data / "wn18rr/entity2text.txt.gz",
    }
    own = {name: {} for name in ("mlm", "bert", "structbert", "electra", "gpt")}
    own |= {"kepler": graph | {"seq_len": 32}, "dialogue": {"data.train": options.data / "sgd/train"}}
    own |= {"elmo": {"objective.samples": 2048}}
    shared, usual = {"steps": 60, "log.every": 5, "data.held_out_mb": 0.02}, None
    for name, settings in own.items():
        mfu = median(train(options, "fast", **{"objective.name": name}, **shared, **settings)[1], "mfu")
        usual = usual or mfu
        if name != "mlm":
            yield f"FLOP rate of `{name}`", f"{mfu:.0%} of the peak", f"{usual:.0%}", f"{mfu / usual:.2f}", 0.8


def overhead(options):
    """Two lengths of one command differ by 500 steps with their input and logs, and a checkpoint."""
    short, long = [train(options, "fast", steps=steps, **{"data.held_out": 0})[0] for steps in (1, 50, 550)][1:]
    case = step.CASES["mini"] | {"method": "fast", "vocabulary": MINI["tokenizer.vocab_size"]}
    bare = step.measure(sys.executable, "ours", **case, precision="auto", settings={"optimizer.name": "muon"})
    yield rates("The whole loop, against the bare step", 500 * 32 * 128 / (long - short), bare, 0.97)


ROWS = [masked_steps, other_steps, fine_tuning, embedding, cold_start, raw_text, objectives, overhead, recipe]


def main():
    known = {row.__name__: row for row in ROWS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("rows", nargs="*", choices=known, metavar="ROW", help=f"of {', '.join(known)}; by default all")
    parser.add_argument("--peer", default=sys.executable, help="a Python with the packages of bench/requirements.txt")
    parser.add_argument("--minutes", type=float, default=45, help="of the classic recipe")
    parser.add_argument("--out", type=Path, default=Path("runs/speed.md"))
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    machine = subprocess.check_output(
        ["sh", "-c", 'lscpu | grep -E "^(Model name|CPU.s.):"; "$0" doctor', PLM], text=True
    )
    with options.out.open("a", buffering=1) as file, tempfile.TemporaryDirectory() as scratch:

        def show(line):
            for stream in sys.stdout, file:
                print(line, file=stream, flush=True)

        options.scratch = Path(scratch)
        show(f"```\n{machine}```\n\n| Work | plm-jax | Peer | Ratio | Target |\n" + "|---" * 5 + "|")
        for name in options.rows or known:
            for cells in known[name](options):
                show(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
