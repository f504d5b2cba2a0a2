"""Embeds the same sentences here, with sentence-transformers and with ONNX Runtime, each in a process of its own.

    python bench/embed.py SENTENCES --peer PYTHON_WITH_TORCH [--count 4000] [--precision bfloat16]

SENTENCES is a folder of gzipped files with one on each line. The peers sort by length, and have our allocator setting
and the best of three batch sizes.
"""

import argparse
import gzip
import itertools
import json
import random
import subprocess
import sys
import time
from pathlib import Path

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"


def ours(texts, precision):
    import plm_jax

    return {"": plm_jax.load(MODEL, hardware={"precision": precision}).embed}


def peer(texts, precision):
    from plm_jax import heap

    heap.keep_freed_memory()
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MODEL, model_kwargs={"dtype": precision})
    return {f", batches of {n}": lambda texts, n=n: model.encode(texts, batch_size=n) for n in (16, 8, 32)}


def onnx(texts, precision):
    """The model's float32 export, with every graph optimization, on texts sorted by length."""
    from plm_jax import heap

    heap.keep_freed_memory()
    import numpy as np
    import onnxruntime
    import tokenizers
    from huggingface_hub import hf_hub_download

    session = onnxruntime.InferenceSession(hf_hub_download(EXPORT, "onnx/model.onnx"))
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(EXPORT, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def embed(texts, size):
        for batch in itertools.batched(
            sorted((each.ids for each in tokenizer.encode_batch_fast(texts)), key=len), size
        ):
            ids = np.array([own + [0] * (len(batch[-1]) - len(own)) for own in batch])
            mask = (ids > 0).astype(np.int64)
            vectors = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
            sums = np.einsum("bld,bl->bd", vectors, mask.astype(np.float32))
            yield sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return {f", batches of {n}": lambda texts, n=n: list(embed(texts, n)) for n in (16, 8, 32)}


def measure(side, texts, precision):
    began = time.perf_counter()
    ways = side(texts, precision)
    next(iter(ways.values()))(texts)
    figures = {"seconds from the start": round(time.perf_counter() - began, 1)}
    for name, embed in ways.items():
        began = time.perf_counter()
        embed(texts)
        figures[f"sentences/s{name}"] = round(len(texts) / (time.perf_counter() - began))
    print(side.__name__, json.dumps(figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--peer", required=True)
    parser.add_argument("--count", type=int, default=4000)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        files = sorted(options.sentences.glob("*.gz"))
        lines = [line for path in files for line in gzip.decompress(path.read_bytes()).decode().splitlines()]
        measure(globals()[options.side], random.Random(0).sample(lines, options.count), options.precision)
    else:
        for side, python in ("ours", sys.executable), ("peer", options.peer), ("onnx", options.peer):
            subprocess.run([python, *sys.argv, "--side", side], check=True)
