import numpy as np
import pytest

import plm_jax
from plm_jax import UserError
from plm_jax.objectives.masking import Examples
from plm_jax.objectives.structbert import shuffle_trigrams
from plm_jax.step import micro_batch

from support import batch_at, experiment, logged


@pytest.fixture(scope="module")
def counting(small, tmp_path_factory):
    """Every sentence says where it stands."""
    path = tmp_path_factory.mktemp("counting") / "text"
    path.write_text(
        "\n\n".join("\n".join(f"Book {book} line {line} ends." for line in range(30)) for book in range(200))
    )
    setup = experiment(small | {"data.train": path, "seq_len": 128, "batch_size": 1500}, "structbert")
    return setup, micro_batch(batch_at(setup, 1))["pairs"]


def test_labels_are_thirds_and_tell_the_truth(counting):
    import re

    setup, pairs = counting
    labels = pairs["labels"][pairs["present"]]
    np.testing.assert_allclose(np.bincount(labels) / len(labels), 1 / 3, atol=0.03)
    for row, slot in np.argwhere(pairs["present"])[::5]:
        own = pairs["segments"][row] == slot + 1
        texts = (
            setup.corpus.tokenizer.decode(pairs["ids"][row][own & (pairs["types"][row] == kind)].tolist())
            for kind in (0, 1)
        )
        first, second = (
            [tuple(map(int, place)) for place in re.findall(r"Book (\d+) line (\d+) ends", text)] for text in texts
        )
        if first and second:
            truth = 0 if first[0][0] != second[0][0] else 1 if first[0] < second[0] else 2
            assert pairs["labels"][row, slot] == truth


def test_five_in_a_hundred_free_trigrams_are_shuffled_and_nothing_else_moves(counting):
    import jax.numpy as jnp

    setup, pairs = counting
    pairs, objective = {name: jnp.asarray(array) for name, array in pairs.items()}, setup.objective.bind({})
    examples = Examples.packed(pairs["seeds"], pairs["segments"])
    masked = objective.mask(pairs, examples, train=True)
    shuffled = shuffle_trigrams(masked, examples, objective.vocabulary, 0.05)
    original, before, after = (np.asarray(ids) for ids in (pairs["ids"], masked.ids, shuffled.ids))

    def marked(part):
        flags = np.zeros(original.shape, int)
        np.add.at(flags, (np.nonzero(part.used)[0], np.asarray(part.picked)[np.asarray(part.used)]), 1)
        return flags

    free, moved = ~np.isin(original, objective.vocabulary.special) & (marked(masked) == 0), marked(shuffled)
    assert moved.max() == 1
    assert free[moved == 1].all()
    assert (before == after)[moved == 0].all()
    assert moved.sum() / 3 / (free[:, :-2] & free[:, 1:-1] & free[:, 2:]).sum() == pytest.approx(0.05, abs=0.002)
    was, now = original[moved == 1].reshape(-1, 3), after[moved == 1].reshape(-1, 3)
    assert (np.sort(was) == np.sort(now)).all()
    distinct = (np.diff(np.sort(was)) > 0).all(axis=1)
    orders, counts = np.unique(
        (now[distinct, :, None] == was[distinct, None]).argmax(axis=2), axis=0, return_counts=True
    )
    assert [0, 1, 2] not in orders.tolist()
    np.testing.assert_allclose(counts / counts.sum(), 0.2, atol=0.03)
    picked, used = np.asarray(shuffled.picked), np.asarray(shuffled.used)
    assert (np.take_along_axis(original, picked, axis=1) == shuffled.targets)[used].all()


@pytest.mark.parametrize(
    ("off", "terms"),
    [
        ({"shuffle_rate": 0, "sentence_task": "next"}, {"mlm", "sentence"}),
        ({"mask_rate": 0, "sentence_task": "off"}, {"shuffled"}),
    ],
)
def test_each_part_can_be_switched_off(small, tmp_path, off, terms):
    row = logged(plm_jax.train("structbert", **small, objective=off, out=tmp_path / "run"))[-1]
    assert {name for name in ("mlm", "shuffled", "sentence") if row.get(name)} == terms
    assert row["loss"] == pytest.approx(sum(row[name] for name in terms))
    with pytest.raises(UserError, match="all three"):
        experiment(small | {"objective": {"mask_rate": 0, "shuffle_rate": 0, "sentence_task": "off"}}, "structbert")
