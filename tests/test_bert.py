"""Sentence pairs, their packing, and runs whose length changes."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plm_jax
from plm_jax import UserError
from plm_jax.config import load_config
from plm_jax.data.packing import pack
from plm_jax.experiment import lay_out
from plm_jax.optim import learning_rate

from support import assert_identical, batch_at, experiment, interrupt_at, logged


@pytest.fixture(scope="module")
def numbered(small, tmp_path_factory):
    """Each sentence says where it stands. Some documents have a single sentence."""
    path = tmp_path_factory.mktemp("numbered") / "text.txt"
    documents = ["\n".join(f"Doc {d} line {s} ends." for s in range(1 + d % 13)) for d in range(150)]
    path.write_text("\n\n".join(documents))
    return small | {"data.train": str(path), "batch_size": 64, "seq_len": 64}


def pairs_at(setup, step):
    """The label, the two texts and the length of each pair."""
    fields = {name: array[0] for name, array in batch_at(setup, step)["pairs"].items()}
    tokenizer = setup.corpus.tokenizer
    for row, slot in np.argwhere(fields["present"]):
        own = fields["segments"][row] == slot + 1
        ids, types = fields["ids"][row, own].tolist(), fields["types"][row, own].tolist()
        middle = ids.index(tokenizer.vocabulary.sep)
        assert (own.argmax(), ids[0], ids[-1]) == (fields["starts"][row, slot], tokenizer.vocabulary.cls, ids[middle])
        assert types == [0] * (middle + 1) + [1] * (len(ids) - middle - 1)
        assert 1 < middle < len(ids) - 2
        yield (
            fields["labels"][row, slot],
            tokenizer.decode(ids[1:middle]),
            tokenizer.decode(ids[middle + 1 : -1]),
            len(ids),
        )


def places(text):
    return [(int(document), int(line)) for document, line in re.findall(r"Doc (\d+) line (\d+) ends", text)]


def test_labels_agree_with_where_the_texts_came_from_and_are_even(numbered):
    setup = experiment(numbered, "bert")
    pairs = [pair for step in range(1, 60) for pair in pairs_at(setup, step)]
    assert len(pairs) == 59 * 64
    assert np.mean([label for label, *_ in pairs]) == pytest.approx(0.5, abs=0.025)
    readable = [(label, places(a), places(b), length) for label, a, b, length in pairs if places(a) and places(b)]
    assert len(readable) > 0.9 * len(pairs)
    for label, first, second, length in readable:
        assert len({document for document, _ in first}) == len({document for document, _ in second}) == 1
        assert (first[0][0] != second[0][0]) == label
        if label == 0 and length < 64:  # nothing was trimmed
            assert second[0][1] == first[-1][1] + 1
    lengths = [np.mean([length for own, *_, length in pairs if own == label]) for label in (0, 1)]
    assert lengths[0] == pytest.approx(lengths[1], rel=0.1)  # length does not give the label away


def test_pairs_are_new_in_each_epoch_and_use_all_the_text(numbered):
    size = experiment(numbered, "bert").streams[-1]["pairs"].mix.sizes[0]
    setup = experiment(numbered | {"batch_size": size}, "bert")
    epochs = [{(a, b) for _, a, b, _ in pairs_at(setup, step)} for step in range(1, 16)]
    assert len(epochs[0] & epochs[1]) < 0.25 * size
    seen = {place for epoch in epochs for pair in epoch for text in pair for place in places(text)}
    (shard,) = setup.corpus.train[0][1].train
    usable = [place for place in places(setup.corpus.tokenizer.decode(shard.tokens.tolist())) if place[0] % 13]
    assert len(seen) > 0.97 * len(usable)


def test_short_pairs_are_a_setting(numbered):
    def mean_length(share):
        return np.mean(
            [pair[3] for pair in pairs_at(experiment(numbered | {"objective.short_share": share}, "bert"), 1)]
        )

    assert mean_length(1) < 0.85 * mean_length(0)


@pytest.mark.parametrize(
    "content",
    ["One long document. " * 300, "\n".join(f"Line {n} stands alone." for n in range(300)) + "\nA b. C d.\nE f. G h."],
    ids=["one document", "one-line documents"],
)
def test_a_corpus_without_usable_documents_is_refused(small, content, tmp_path):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(UserError, match=r"a\.txt cannot give sentence pairs.*blank lines"):
        plm_jax.train("bert", **small | {"data.train": tmp_path / "a.txt"}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@given(st.lists(st.integers(1, 40)), st.integers(1, 6))
def test_packing_places_each_example_once_within_the_limits(lengths, per_row):
    rows = pack(lengths, 40, per_row)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert all(sum(lengths[index] for index in row) <= 40 and len(row) <= per_row for row in rows)
    assert sum(sum(lengths[index] for index in row) <= 20 and len(row) < per_row for row in rows) <= 1


def test_packing_makes_the_step_smaller(small):
    _, phases = lay_out(experiment(small | {"seq_len": 128, "batch_size": 32}, "bert"))
    assert phases[0].split.per_device(32) <= 12


def test_the_preset_has_the_papers_schedule():
    config = load_config("bert", {}).config
    assert [config.at(step, config.steps).seq_len for step in (1, 900_000, 900_001, 10**6)] == [128, 128, 512, 512]
    assert learning_rate(config.optimizer, 10_000, config.steps) == 1e-4


@pytest.mark.slow
def test_one_run_grows_longer_and_resumes_across_the_change(numbered, tmp_path, monkeypatch):
    overrides = numbered | {"phases": [{"until": 0.5, "seq_len": 16}], "batch_size": 8, "checkpoint.keep_every": 2}
    run = plm_jax.train("bert", **overrides, out=tmp_path / "run")
    for row in logged(run):
        assert row["loss"] == pytest.approx(row["mlm"] + row["nsp"])
    assert [plm_jax.load(run / f"checkpoints/{step}").config.seq_len for step in (2, 6)] == [16, 64]
    positions = [
        plm_jax.load(run / f"checkpoints/{step}").params["backbone"]["embeddings"]["positions"]["embedding"]
        for step in (2, 4)
    ]
    moved = np.abs(positions[1] - positions[0]).max(axis=1) > 1e-6  # weight decay alone moves them less
    assert (moved[:32].all(), moved[64:].any()) == (True, False)
    interrupt_at(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        plm_jax.train("bert", **overrides, out=tmp_path / "broken")
    assert_identical(plm_jax.train("bert", **overrides, out=tmp_path / "broken"), run)
