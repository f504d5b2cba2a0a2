"""Times preparation beside SentencePiece's own encoding, at the corpus's size and at ten times it, and then the input.

    python bench/data.py TEXT

Preparation is the whole `plm prepare` command from an empty cache. SentencePiece gets the same documents' lines already
in memory, and all cores. Memory is the peak, over time, of the command and its workers together.
"""

import contextlib
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import sentencepiece

from plm_jax.config import load_config
from plm_jax.data.batches import Batches, Split
from plm_jax.data.readers import list_files, read_documents
from plm_jax.experiment import set_up
from plm_jax.settings import Source

PLM = Path(sys.executable).with_name("plm")


def prepare(scratch, *overrides):
    """Seconds, peak megabytes and the store."""
    environment = os.environ | {"PLM_CACHE": tempfile.mkdtemp(dir=scratch)}
    start, peak = time.perf_counter(), 0
    command = [PLM, "prepare", "fast", *overrides]
    process = psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children()]))
        time.sleep(0.1)
    assert process.returncode == 0, command
    return time.perf_counter() - start, peak / 1e6, Path(process.stdout.readline().strip())


def encoding_speed(model, documents):
    lines = [line for document in documents for line in document.split("\n")]
    processor = sentencepiece.SentencePieceProcessor(model_file=str(model))
    start = time.perf_counter()
    processor.encode(lines, num_threads=os.cpu_count(), return_type="numpy")
    return sum(len(line.encode()) + 1 for line in lines) / 1e6 / (time.perf_counter() - start)


def write_copies(documents, folder, copies):
    """Each copy of a document gets a line of its own, or it would be dropped as a duplicate."""
    folder.mkdir()
    for copy in range(copies):
        with gzip.open(folder / f"{copy}.jsonl.gz", "wt", compresslevel=1, encoding="utf-8") as file:
            file.writelines(json.dumps({"text": f"{text}\n{copy}"}, ensure_ascii=False) + "\n" for text in documents)


def input_speed(store, batch_size, seq_len, preset):
    overrides = {"data.train": store, "batch_size": batch_size, "seq_len": seq_len}
    batches = Batches(set_up(load_config(preset, overrides)).streams[-1], 0)
    start, step, tokens = time.perf_counter(), 0, 0
    while time.perf_counter() - start < 3:
        step += 1
        (fields,) = batches.shuffled(step, Split()).values()
        tokens += (fields["segments"] > 0).sum()
    return tokens / (time.perf_counter() - start)


def main(text):
    source = Source(path=text)
    documents = [document for file in list_files(source) for document in read_documents(file, source)[1]]
    megabytes = sum(len(document.encode()) for document in documents) / 1e6
    with tempfile.TemporaryDirectory() as scratch:
        write_copies(documents, Path(scratch, "tenfold"), 10)
        print(
            "| Text | Tokenizer | Seconds | MB/s | SentencePiece, MB/s | Ratio | Peak memory, MB |\n" + "|---" * 7 + "|"
        )
        for path, size in (text, megabytes), (Path(scratch, "tenfold"), 10 * megabytes):
            trained = prepare(scratch, f"data.train={path}")
            model = trained[2] / "tokenizer.model"
            given = prepare(scratch, f"data.train={path}", f"tokenizer.path={model}")
            reference = encoding_speed(model, documents)
            for name, (seconds, peak, _) in ("given", given), ("trained too", trained):
                speeds = f"{size / seconds:.1f} | {reference:.1f} | {size / seconds / reference:.2f}"
                print(f"| {size:,.0f} MB | {name} | {seconds:.1f} | {speeds} | {peak:,.0f} |", flush=True)
        rows = [
            f"| {preset} | {batch_size} x {seq_len} | {input_speed(given[2], batch_size, seq_len, preset) / 1e6:.0f} |"
            for preset, batch_size, seq_len in [
                ("fast", 32, 128),
                ("fast", 256, 128),
                ("roberta", 8192, 512),
                ("bert", 256, 512),
            ]
        ]
        print("\n| Preset | Batch | Million tokens/s |\n|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
