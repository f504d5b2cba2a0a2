"""From raw text to the first batch with datasets and tokenizers: python bench/datasets_peer.py JSONL_FOLDER CACHE

The tokenizer is trained on as much text as ours. No network is built, so this side does less than ours.
"""

import os
import sys

import datasets
import numpy as np
from tokenizers import ByteLevelBPETokenizer

SAMPLE_BYTES, LENGTH = 32e6, 128


def rows(batch):
    ids = np.concatenate(
        [np.array(each.ids, np.uint16) for each in tokenizer._tokenizer.encode_batch_fast(batch["text"])]
    )
    return {"input_ids": ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH)}


if __name__ == "__main__":
    folder, cache = sys.argv[1:]
    text = datasets.load_dataset("json", data_dir=folder, split="train", cache_dir=cache, num_proc=os.cpu_count())
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(text[:: max(1, round(text.data.nbytes / SAMPLE_BYTES))]["text"], vocab_size=8192)
    next(text.map(rows, batched=True, remove_columns=text.column_names).shuffle(0).iter(32))
