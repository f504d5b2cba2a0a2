import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plm_jax.data import order
from plm_jax.data.batches import Split
from plm_jax.data.order import Shuffle, interleave
from plm_jax.data.rows import row_starts
from plm_jax.hashing import root

from support import batch_at, experiment, make_documents, one_epoch

CUTS = ["full", "full-sentences", "doc-sentences"]


@given(
    st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=6), min_size=1),
    st.integers(4, 40),
    st.sampled_from(CUTS),
)
def test_rows_fit_cover_the_text_and_end_where_they_should(documents, seq_len, cut):
    sentences = np.cumsum([0, *itertools.chain(*documents)])
    offsets = np.cumsum([0, *map(sum, documents)])
    starts = row_starts(sentences, offsets, seq_len, cut).tolist()
    assert (starts[0], starts[-1]) == (0, offsets[-1])

    def framed(start, end):
        return end - start + 2 * (1 + np.count_nonzero((offsets > start) & (offsets < end)))

    for start, end in itertools.pairwise(starts):
        assert start < end
        assert framed(start, end) <= seq_len
        if end == offsets[-1]:
            continue
        sentence_end = sentences[sentences > end][0]
        if cut == "full":
            assert framed(start, end) >= seq_len - 4
        elif end not in sentences:
            assert not ((sentences > start) & (sentences < end)).any()  # only an over-long sentence is cut
        elif cut == "doc-sentences" and end in offsets:
            assert framed(start, offsets[offsets > end][0]) > seq_len
        else:
            assert framed(start, sentence_end) > seq_len
            assert cut == "full-sentences" or framed(start, end) == end - start + 2  # no neighbour caused the cut


@pytest.mark.parametrize("cut", CUTS)
def test_an_epoch_holds_every_token_once_in_framed_segments(small, cut):
    setup = experiment(small | {"objective.rows": cut, "objective.whole_word": True})
    tokenizer, (shard,) = setup.corpus.tokenizer, setup.corpus.train[0][1].train
    vocabulary, pieces, word_starts = tokenizer.vocabulary, [], []
    for fields in one_epoch(setup):
        assert ((fields["ids"] == vocabulary.pad) == (fields["segments"] == 0)).all()
        word_starts += fields["word_starts"][~np.isin(fields["ids"], vocabulary.special)].tolist()
        for ids, segments in zip(fields["ids"], fields["segments"], strict=True):
            for segment in range(1, segments.max() + 1):
                first, *body, last = ids[segments == segment]
                assert (first, last) == (vocabulary.cls, vocabulary.sep)
                pieces.append(body)
    assert np.array_equal(np.concatenate(pieces), shard.tokens)
    assert set(shard.documents[1:]) <= set(np.cumsum(list(map(len, pieces))))
    for token, starts in zip(shard.tokens, word_starts, strict=True):
        if (surface := tokenizer.surfaces[token]).strip().isalpha():
            assert starts == surface.startswith(b" ")


@pytest.mark.parametrize("size", [1, 15, 16, 17, 1000, 65_537, 262_145])
def test_each_epoch_is_a_new_permutation(size):
    epochs, examples = Shuffle(size, root(0))(np.arange(2 * size))
    assert np.array_equal(epochs, np.repeat([0, 1], size))
    assert np.array_equal(np.sort(examples.reshape(2, size)), np.tile(np.arange(size), (2, 1)))
    if size > 1:
        assert not np.array_equal(examples[:size], examples[size:])
        assert not np.array_equal(examples[size:], Shuffle(size, root(1))(np.arange(size))[1])


def test_a_batch_from_a_sorted_corpus_comes_from_all_of_it(monkeypatch):
    monkeypatch.setattr(order, "_WINDOW", 200)
    for first in 0, 50_000, 99_900:
        assert len(set(Shuffle(100_000, root(0))(np.arange(first, first + 100))[1] // 10_000)) == 10


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5))
def test_sources_are_taken_in_turn_by_weight_without_gaps(weights):
    shares = interleave(np.arange(5000), weights)
    assert np.array_equal(np.sort(np.concatenate([slots for slots, _ in shares])), np.arange(5000))
    for weight, (_, places) in zip(weights, shares, strict=True):
        assert np.array_equal(places, np.arange(len(places)))
        assert abs(len(places) - 5000 * weight / sum(weights)) <= len(weights)


def test_weights_decide_the_mix_of_a_real_batch(small, tmp_path):
    (tmp_path / "rare.txt").write_text("\n\n".join(document.upper() for document in make_documents(20)))
    setup = experiment(small | {"data.train": {small["data.train"]: 1, str(tmp_path / "rare.txt"): 3}})
    for step in 1, 10**9:
        rows = batch_at(setup, step)["text"]["ids"][0]
        assert sum(setup.corpus.tokenizer.decode(row.tolist()).isupper() for row in rows) == 9


@pytest.mark.parametrize("objective", ["mlm", "bert"])
@pytest.mark.parametrize(("micro_batches", "devices", "hosts"), [(1, 2, 2), (2, 4, 4), (3, 8, 2)])
def test_hosts_build_their_own_rows_of_one_batch(small, objective, micro_batches, devices, hosts):
    setup = experiment(small | {"objective.name": objective})
    ((stream, whole),) = batch_at(setup, 500).items()
    parts = [batch_at(setup, 500, Split(Fraction(1, micro_batches), devices, host, hosts)) for host in range(hosts)]
    used = whole["segments"].any(axis=-1).sum()
    for field, expected in whole.items():
        joined = np.concatenate([part[stream][field] for part in parts], axis=1).reshape(-1, *expected.shape[2:])
        assert np.array_equal(joined[:used], expected[0, :used])
        assert field != "segments" or not joined[used:].any()


@pytest.mark.parametrize(("masks", "distinct"), [("dynamic", 6), ("static", 2)])
def test_masks_are_new_each_epoch_unless_static(small, masks, distinct):
    rows = experiment(small).streams[-1]["text"].mix.sizes[0]
    setup = experiment(small | {"objective.masks": masks, "objective.static_copies": 2, "batch_size": rows})
    epochs = [batch_at(setup, step)["text"] for step in range(1, 7)]
    assert len(np.unique([epoch["mask_seeds"] for epoch in epochs])) == distinct * rows
    assert len(np.unique([epoch["seeds"] for epoch in epochs])) == 6 * rows  # dropout is always fresh
