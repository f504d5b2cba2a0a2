"""Times every kind of work beside its peer, prints one table, and saves it with a description of the machine.

    python bench/table.py DATA --peer PYTHON_WITH_TORCH [--out FILE] [ROW ...]

DATA holds enwiki/, sentence_bank/, trec/, chnsenticorp/, sgd/ and wn18rr/. All rows take two to three hours on
two cores, and `recipe` one of them. Nothing else should run meanwhile.
"""

import argparse
import gzip
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import data
import embed
import finetune
import step
from finetune import timed
from step import TURNS
from turns import in_turns

from plm_jax.data.readers import list_files, read_documents
from plm_jax.metrics import logged_rows
from plm_jax.settings import Source

HERE, PLM = Path(__file__).parent, Path(sys.executable).with_name("plm")
MINI = {"model.size": "mini", "batch_size": 32, "seq_len": 128, "tokenizer.vocab_size": 8192}
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def words(options, **settings):
    settings = MINI | {"data.train": options.data / "enwiki", "out": tempfile.mkdtemp(dir=options.scratch)} | settings
    return [f"{key}={value}" for key, value in settings.items()]


def train(options, preset, cache="cache", **settings):
    """The seconds of the whole command, and the last row of its log."""
    out, environment = Path(tempfile.mkdtemp(dir=options.scratch)), {"PLM_CACHE": str(options.scratch / cache)}
    seconds, _ = timed([PLM, "train", preset, *words(options, out=out, **settings)], env=os.environ | environment)
    return seconds, list(logged_rows(out))[-1]


def real_steps(options, unit, preset, **settings):
    return [sys.executable, HERE / "real_steps.py", unit, preset, *words(options, **settings)]


def against_peer(options, preset, **settings):
    """Tokens a second on real text, and those of transformers at its best on full rows."""
    case = step.CASES["mini"] | {"method": preset, "vocabulary": MINI["tokenizer.vocab_size"]}
    own, *theirs = in_turns([real_steps(options, "tokens", preset, **settings), *step.peers(options.peer, case)], TURNS)
    return own, max(theirs)


def rates(work, ours, theirs, target, unit="tokens/s"):
    return work, f"{ours:,.0f} {unit}", f"{theirs:,.0f} {unit}", f"{ours / theirs:.2f}", target


def times(work, ours, theirs, target):
    return work, f"{ours:,.1f} s", f"{theirs:,.1f} s", f"{theirs / ours:.2f}", target


def recipe(options):
    """`fast` gets ever more steps until it reaches the loss, each time from an empty cache.

    transformers' time is that of the classic recipe here, scaled by the speeds of the two steps.
    """
    rare = {"eval.every": 10**6}
    classic, goal = train(
        options, "roberta", cache="classic", time=f"{options.minutes}m", **rare, **{"optimizer.lr": 1e-3}
    )
    for share in 64, 48, 32, 24, 16, 12, 8, 6, 4, 2, 1:
        seconds, own = train(options, "fast", cache=f"empty-{share}", steps=max(1, goal["step"] // share), **rare)
        print(f"{goal}\n{own}", file=sys.stderr)
        if own["eval/loss"] <= goal["eval/loss"]:
            here, there = against_peer(options, "roberta")
            work = f"To a held-out loss of {goal['eval/loss']:.2f}, against the classic recipe"
            yield times(f"{work} here", seconds, classic, 6)
            yield times(f"{work} on transformers", seconds, classic * here / there, 20)
            return
    sys.exit("fast did not reach the classic recipe's loss")


def one_step(options, work, target, **case):
    own, theirs, share = step.compare(options.peer, case)
    return rates(f"{work} ({share:.0%} of the peak)", own, theirs, target)


def masked_steps(options):
    base = step.CASES["base"] | {"method": "roberta"}
    yield one_step(options, "Masked-token step, 4×256", 4, **step.CASES["mini"], method="roberta")
    yield one_step(options, "Masked-token step, base, length 128", 2, **base)
    yield one_step(options, "Masked-token step, base, length 512", 2, **base | {"rows": 2, "length": 512})


def other_steps(options):
    """Pairs are packed, so our side of that row has real ones, and counts no padding."""
    yield rates("BERT pairs, 4×256", *against_peer(options, "bert", phases=[]), 2.5)
    for method in "electra", "gpt":
        yield one_step(options, f"{method.upper()} step, 4×256", 2.5, **step.CASES["mini"], method=method)


def fine_tuning(options):
    for task, texts in ("trec", "short texts"), ("reviews", "texts of up to 512 tokens"):
        ours = finetune.ours(task, options.data, 0)[0]
        for grouped in False, True:
            theirs = finetune.peer(options.peer, task, options.data, 0, step.best_precision(), grouped)[0]
            yield times(f"Fine-tuning on {texts}" + ", the peer grouping by length" * grouped, ours, theirs, 2)


def inference(options):
    """The command's row has its start-up and compilation, and the peer's side of it has neither."""
    sentences, count = options.data / "sentence_bank", 10_000
    for work in "predict", "embed":
        found, peak = embed.speeds(options.peer, sentences, work, count)
        print(f"{work}: {found}; the float32 peak is {peak / 1e9:,.0f} GFLOP/s", file=sys.stderr)
        peers = {side: rate for side, rate in found.items() if side[0] != "ours"}
        wide = max(rate for (_, precision), rate in peers.items() if precision == "float32")
        yield rates(f"`{work}` in float32", found["ours", "float32"], wide, 1.5, "texts/s")
        if ("ours", "bfloat16") in found:
            yield rates(f"`{work}` in bfloat16", found["ours", "bfloat16"], max(peers.values()), 1.5, "texts/s")
    (file := options.scratch / "texts.txt").write_text("\n".join(embed.sample(sentences, count)))
    seconds, _ = timed([PLM, "embed", embed.MODELS["embed"], file, "--out", options.scratch / "vectors.npy"])
    yield rates("`plm embed`, the whole command", count / seconds, wide, 1.5, "texts/s")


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
    """Each with the network and the optimizer of `fast`, on real data."""
    graph = {
        "data.train": options.data / "wn18rr/train.tsv.gz",
        "data.entities": options.data / "wn18rr/entity2text.txt.gz",
    }
    own = {name: {} for name in ("mlm", "bert", "structbert", "electra", "gpt")}
    own |= {"kepler": graph | {"seq_len": 32}, "dialogue": {"data.train": options.data / "sgd/train"}}
    own |= {"elmo": {"objective.samples": 2048}}
    commands = [real_steps(options, "flops", "fast", **{"objective.name": name}, **own[name]) for name in own]
    usual, *others = in_turns(commands, TURNS)
    for name, rate in zip(list(own)[1:], others, strict=True):
        yield rates(f"`{name}`, against `mlm`", rate / 1e9, usual / 1e9, 0.8, "GFLOP/s")


def overhead(options):
    """The loop is timed around steps that do nothing, so this is the most that it can add."""
    steps = 1000
    idle = float(timed(real_steps(options, "idle", "fast", steps=steps, **{"data.held_out": 0}))[1]) / steps
    (rate,) = in_turns([real_steps(options, "tokens", "fast")], TURNS)
    bare = MINI["batch_size"] * MINI["seq_len"] / rate
    yield "Input, logs and checkpoints", f"{idle * 1e3:.1f} ms", f"{bare * 1e3:.0f} ms", f"{idle / bare:.1%}", "3%"


ROWS = [masked_steps, other_steps, fine_tuning, inference, cold_start, raw_text, objectives, overhead, recipe]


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
        os.environ["PLM_CACHE"] = str(options.scratch / "cache")
        show(f"```\n{machine}```\n\n| Work | plm-jax | Peer | Ratio | Target |\n" + "|---" * 5 + "|")
        for name in options.rows or known:
            for cells in known[name](options):
                show(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
