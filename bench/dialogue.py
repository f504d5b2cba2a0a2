"""How well ReplDisc's labels can be told from lengths alone, without reading a word.

    python bench/dialogue.py init=MODEL data.train=TRAIN data.eval=DEV [KEY=VALUE]...

Gradient-boosted trees learn from the utterances' lengths and roles in 400 training batches of the preset `dialogue`,
and are scored on the held-out conversations, drawn 8 times.
"""

import itertools
import sys

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from plm_jax.config import load_config, parse_overrides
from plm_jax.data.batches import Batches, Split
from plm_jax.experiment import set_up

TURNS = 32


def examples(batches):
    """For each conversation: its label, then its size, each role's statistics, and the lengths from either end."""
    for fields in (batch["conversations"] for batch in batches):
        for micro, row, slot in np.argwhere(fields["judged"]):
            own = fields["segments"][micro, row] == slot + 1
            turns, firsts, lengths = np.unique(fields["turns"][micro, row, own], return_index=True, return_counts=True)
            roles = fields["roles"][micro, row, own][firsts]
            by_role = [
                f(lengths[roles == role]) if role in roles else 0 for role in (0, 1) for f in (min, max, np.mean)
            ]
            ends = [np.pad(order, (0, TURNS))[:TURNS] for order in (lengths, lengths[::-1])]
            sizes = [len(turns), own.sum(), turns[0], lengths.std()]
            yield [fields["replaced"][micro, row, slot], *sizes, *by_role, *itertools.chain(*ends)]


def main():
    experiment = set_up(load_config("dialogue", parse_overrides(sys.argv[1:])))
    config, batches = experiment.config, Batches(experiment.streams[-1], 0)
    train = np.array(list(examples(batches.shuffled(step, Split()) for step in range(1, 401))))
    streams = experiment.objective.streams(experiment.corpus, config.seq_len, config.batch_size, train=False)
    drawn = (Batches(streams, seed) for seed in range(8))
    test = np.array(list(examples(own.in_order(n, Split()) for own in drawn for n in range(own.once_through()))))
    accuracy = (
        HistGradientBoostingClassifier(random_state=0).fit(train[:, 1:], train[:, 0]).score(test[:, 1:], test[:, 0])
    )
    print(f"From lengths alone: {accuracy:.1%} of {len(test):,}, of which {test[:, 0].mean():.1%} were replaced")


if __name__ == "__main__":
    main()
