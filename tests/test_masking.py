import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plm_jax.data.tokenizer import Vocabulary
from plm_jax.hashing import fold, root
from plm_jax.objectives.masking import Examples, mask_tokens

VOCABULARY = Vocabulary(size=1000, pad=0, cls=2, sep=3, mask=999, unknown=1, special=(0, 1, 2, 3, 999))
ROW = np.array([2, *range(100, 130), 3, 2, *range(130, 153), 3, 0, 0, 0])  # 53 ordinary tokens
ORDINARY = ROW >= 100
ROWS = 4000


def mask(rate, seed=0, **options):
    examples = Examples.rows(fold(root(seed), np.arange(ROWS)), len(ROW))
    masked = mask_tokens(np.tile(ROW, (ROWS, 1)), examples, VOCABULARY, rate, **options)
    chosen = np.zeros((ROWS, len(ROW)), int)
    np.add.at(chosen, (np.arange(ROWS)[:, None], np.asarray(masked.picked)), np.asarray(masked.used))
    assert np.array_equal(masked.targets, ROW[masked.picked])
    return np.asarray(masked.ids), chosen


@pytest.mark.parametrize("rate", [0.01, 0.15, 0.3, 1.0])
def test_distinct_ordinary_tokens_are_chosen_evenly_at_the_rate(rate):
    ids, chosen = mask(rate)
    assert chosen.max() == 1
    assert not chosen[:, ~ORDINARY].any()
    assert (ids == ROW)[chosen == 0].all()
    assert set(chosen.sum(axis=1)) <= {np.floor(53 * rate), np.ceil(53 * rate)}
    assert chosen.sum() / ROWS == pytest.approx(53 * rate, abs=0.03)
    assert chosen[:, ORDINARY].mean(axis=0) == pytest.approx(rate, abs=0.03)


@jax.jit
def masked_row(row, seed):
    return mask_tokens(row[None], Examples.rows(seed[None], len(row)), VOCABULARY, 0.3)


@given(st.lists(st.sampled_from([0, 1, 3, 999, 4, 500, 998]), max_size=30), st.integers(0, 2**32 - 1))
def test_any_row_loses_only_its_share_of_ordinary_tokens(tokens, seed):
    row = np.array([2, *tokens, 3] + [0] * (30 - len(tokens)))
    masked, ordinary = jax.device_get(masked_row(row, np.uint32(seed))), ~np.isin(row, VOCABULARY.special)
    places = masked.picked[masked.used]
    assert abs(len(set(places)) - 0.3 * ordinary.sum()) < 1
    assert ordinary[places].all()
    assert np.array_equal(masked.targets[masked.used], row[places])
    assert np.array_equal(np.delete(masked.ids[0], places), np.delete(row, places))


@pytest.mark.parametrize(("mask_share", "random_share"), [(0.8, 0.1), (1, 0), (0.2, 0.7)])
def test_the_shares_of_masked_replaced_and_kept(mask_share, random_share):
    ids, chosen = mask(0.3, mask_share=mask_share, random_share=random_share)
    replaced = ids[(ids != ROW) & (ids != VOCABULARY.mask)]
    assert (ids == VOCABULARY.mask).sum() / chosen.sum() == pytest.approx(mask_share, abs=0.01)
    assert len(replaced) / chosen.sum() == pytest.approx(random_share, abs=0.01)
    assert not random_share or (replaced.min(), replaced.max()) == (4, 998)


def test_identical_rows_get_different_masks_and_a_seed_replays_them():
    ids, _ = mask(0.15)
    assert len(np.unique(ids, axis=0)) == ROWS
    assert np.array_equal(ids, mask(0.15)[0])
    assert not np.array_equal(ids, mask(0.15, seed=1)[0])


def test_a_word_is_chosen_whole_or_not_at_all_and_the_rate_holds():
    starts = np.random.default_rng(0).random(len(ROW)) < 0.4
    starts[[1, 33]] = False  # a document may begin in the middle of a word
    _, chosen = mask(0.15, word_starts=np.tile(starts, (ROWS, 1)))
    inside = np.flatnonzero(~starts & ORDINARY & np.roll(ORDINARY, 1))
    assert np.array_equal(chosen[:, inside], chosen[:, inside - 1])
    assert not chosen[:, ~ORDINARY].any()
    assert chosen.sum() / ROWS == pytest.approx(53 * 0.15, rel=0.02)


@pytest.mark.parametrize("words", [False, True])
def test_a_packed_example_is_masked_as_it_would_be_alone(words):
    second = slice(32, 57)
    segments = np.tile([1] * 32 + [2] * 25 + [0] * 3, (ROWS, 1))
    seeds = fold(root(0), np.arange(2 * ROWS)).reshape(ROWS, 2)
    ids, starts = np.tile(ROW, (ROWS, 1)), np.tile(ROW % 3 == 0, (ROWS, 1))

    def masked(part, examples):
        return mask_tokens(ids[:, part], examples, VOCABULARY, 0.3, word_starts=starts[:, part] if words else None).ids

    packed = masked(slice(None), Examples.packed(seeds, segments))
    assert np.array_equal(packed[:, second], masked(second, Examples.rows(seeds[:, 1], 25)))
