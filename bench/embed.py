"""Embeds sentences, or scores pairs of them, here, with sentence-transformers and with ONNX Runtime.

    python bench/embed.py SENTENCES --peer PYTHON_WITH_TORCH [--count 10000] [--work predict]

SENTENCES is a folder of gzipped files with one on each line. The peers sort by length, and have our allocator setting
and the best of three batch sizes. Each side takes a quarter of the texts at a time, after a turn that warms it up.
"""

import argparse
import gzip
import itertools
import random
import sys
import tempfile
import timeit
from pathlib import Path

from step import best_precision
from turns import in_turns, peak_command, serve, share_our_allocator

MODELS = {"embed": "sentence-transformers/all-MiniLM-L6-v2", "predict": "cross-encoder/ms-marco-MiniLM-L6-v2"}
LENGTH, TURNS = 256, 4


def ours(work, precision, _):
    import plm_jax

    return getattr(plm_jax.load(MODELS[work], seq_len=LENGTH, hardware={"precision": precision}), work)


def at_best_batch(run, sample):
    size = min((8, 16, 32), key=lambda size: min(timeit.repeat(lambda: run(sample, size), number=1, repeat=2)))
    return lambda texts: run(texts, size)


def sentence_transformers(work, precision, sample):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    model = (SentenceTransformer if work == "embed" else CrossEncoder)(MODELS[work], model_kwargs={"dtype": precision})
    model.max_seq_length = LENGTH
    run = model.encode if work == "embed" else model.predict
    return at_best_batch(lambda texts, size: run(texts, batch_size=size), sample)


def onnx_session(work):
    """With every graph optimization. Only the embedding model has a published export."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    if work == "embed":
        return onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    import torch
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODELS[work], attn_implementation="eager")
    inputs = {name: torch.ones((2, 8), dtype=int) for name in ("input_ids", "attention_mask", "token_type_ids")}
    shapes = {name: {0: "rows", 1: "tokens"} for name in inputs}
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, (), f"{folder}/m.onnx", kwargs=inputs, dynamic_shapes=shapes, verbose=False)
        return onnxruntime.InferenceSession(f"{folder}/m.onnx")


def onnx(work, _, sample):
    import numpy as np
    import tokenizers

    session, tokenizer = onnx_session(work), tokenizers.Tokenizer.from_pretrained(MODELS[work])
    tokenizer.no_padding()
    tokenizer.enable_truncation(LENGTH)

    def one(batch):
        padded = [[own + [0] * (len(batch[-1]) - len(own)) for own in (each.ids, each.type_ids)] for each in batch]
        ids, types = np.array(padded).swapaxes(0, 1)
        x = session.run(None, {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": types})[0]
        if work == "predict":
            return x
        sums = np.einsum("bld,bl->bd", x, np.sign(ids).astype(np.float32))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def run(texts, size):
        return [one(batch) for batch in itertools.batched(sorted(tokenizer.encode_batch_fast(texts), key=len), size)]

    return at_best_batch(run, sample)


def sample(sentences, count):
    files = sorted(sentences.glob("*.gz"))
    lines = [line for path in files for line in gzip.decompress(path.read_bytes()).decode().splitlines()]
    return random.Random(0).sample(lines, count)


def turns_of(options):
    name, precision = options.side
    if name != "ours":
        share_our_allocator()
    texts = sample(options.sentences, options.count)
    if options.work == "predict":  # a short query and a passage
        texts = [(" ".join(query.split()[:6]), text) for query, text in zip(reversed(texts), texts, strict=True)]
    run = globals()[name](options.work, precision, texts[:200])
    parts = [texts[turn::TURNS] for turn in range(TURNS)]
    for part in parts[0] if name == "ours" else texts[:8], *parts:  # the peers are warm from choosing a batch
        run(part)
        yield len(part)


def speeds(peer, sentences, work, count):
    """Texts a second, by side and precision; and the peak in float32. bfloat16 takes part only where it is native."""
    best = best_precision()
    sides = dict.fromkeys([("ours", "float32"), ("onnx", "float32"), ("ours", best), ("sentence_transformers", best)])
    arguments = [__file__, sentences, "--work", work, "--count", count, "--side"]
    commands = [[sys.executable if side[0] == "ours" else peer, *arguments, *side] for side in sides]
    *found, peak = in_turns([*commands, peak_command("float32")], TURNS)
    return dict(zip(sides, found, strict=True)), peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--peer", default=sys.executable)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--work", choices=list(MODELS), default="embed")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        serve(turns_of(options))
    else:
        found, _ = speeds(options.peer, options.sentences, options.work, options.count)
        for side, speed in found.items():
            print(f"{', '.join(side)}: {speed:,.0f} texts/s")
