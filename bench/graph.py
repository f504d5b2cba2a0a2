"""Time and memory on a generated graph of Wikidata5M's size: 4.6 million entities, 20 million triples, 822 relations.

    python bench/graph.py FOLDER [--share 0.1] [--words 20]

It runs `plm prepare kepler` and then 50 steps of `plm train kepler` on a tiny model. Memory is the peak, over time, of
the command and its workers together, mapped files included.
"""

import argparse
import contextlib
import re
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import psutil

PLM = Path(sys.executable).with_name("plm")
ENTITIES, TRIPLES, RELATIONS, AT_ONCE = 4_600_000, 20_000_000, 822, 100_000


def generate(folder, share, words):
    """Heads are uniform. Tails and relations follow Zipf's law, as a real graph's do."""
    rng, vocabulary = np.random.default_rng(0), np.array(re.findall("[a-z]+", " ".join(topics.values())), object)
    entities = int(share * ENTITIES)
    with (folder / "entities.tsv").open("w") as file:
        for first in range(0, entities, AT_ONCE):
            texts = rng.choice(vocabulary, (min(AT_ONCE, entities - first), words)).tolist()
            file.writelines(f"Q{number}\t{' '.join(text)}\n" for number, text in enumerate(texts, first))
    with (folder / "triples.tsv").open("w") as file:
        for _ in range(0, int(share * TRIPLES), AT_ONCE):
            relations, tails = (
                (count ** rng.random(AT_ONCE)).astype(int).tolist() for count in (RELATIONS + 1, entities)
            )
            rows = zip(rng.integers(entities, size=AT_ONCE).tolist(), relations, tails, strict=True)
            file.writelines(f"Q{head}\tP{relation}\tQ{tail}\n" for head, relation, tail in rows)


def measure(*arguments):
    start, peak, process = time.perf_counter(), 0, psutil.Popen([PLM, *arguments])
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children()]))
        time.sleep(0.1)
    assert process.returncode == 0, arguments
    print(f"plm {arguments[0]}: {time.perf_counter() - start:,.0f} s, {peak / 1e9:.2f} GB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--share", type=float, default=1, help="of Wikidata5M's size")
    parser.add_argument("--words", type=int, default=20, help="in a description")
    options = parser.parse_args()
    (folder := options.folder).mkdir()
    generate(folder, options.share, options.words)
    files = f"data.train={folder}/triples.tsv", f"data.entities={folder}/entities.tsv", f"data.store={folder}/store"
    settings = "kepler", *files, "model.size=tiny", "batch_size=64", "steps=50", "data.held_out_mb=0.1"
    measure("prepare", *settings)
    measure("train", *settings, f"out={folder}/run")


if __name__ == "__main__":
    main()
