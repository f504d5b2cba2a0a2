import json
import math
import os
from collections import Counter

import numpy as np
import pytest

from plm_jax.data import prepare, staging
from plm_jax.data.corpus import open_corpus
from plm_jax.errors import UserError
from plm_jax.settings import Data, TokenizerSettings

from support import make_documents, stored_documents

SMALL = TokenizerSettings(vocab_size=400)


def write(path, documents):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n\n".join(documents), "utf-8")
    return str(path)


def texts(corpus):
    train = [shard for _, store in corpus.train for shard in store.train]
    return stored_documents(train, corpus.tokenizer), stored_documents(corpus.held_out, corpus.tokenizer)


def flat(documents):
    return [document.replace("\n", " ") for document in documents]


@pytest.fixture
def many_shards(monkeypatch):
    """Small parts, worked on in this process so that the sizes apply."""
    monkeypatch.setattr(staging, "PART_BYTES", 3000)
    monkeypatch.setattr(staging, "_BUCKET_DOCUMENTS", 70)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")


def test_each_document_is_stored_once_and_whole(tmp_path, many_shards):
    documents = make_documents(300)
    write(tmp_path / "a/1.txt", documents[:200] + documents[:10])
    write(tmp_path / "a/2.txt", documents[190:250])
    sources = [str(tmp_path / "a"), write(tmp_path / "b.txt", documents[245:])]
    corpus = open_corpus(Data(train=sources, held_out=0.1), SMALL)
    train, held_out = texts(corpus)
    assert sorted(train + held_out) == sorted(flat(documents))
    assert 0.08 < sum(map(len, held_out)) / sum(map(len, documents)) < 0.13
    assert [store.record["duplicates"] for _, store in corpus.train] == [20, 5]
    assert len(corpus.train[0][1].train) > 5
    sentences = sum(shard.record["sentences"] for _, store in corpus.train for shard in store.train + store.held_out)
    assert sentences == sum(document.count("\n") + 1 for document in documents)


def test_documents_of_data_eval_leave_the_training_text(tmp_path):
    documents = make_documents(100)
    data = Data(train=write(tmp_path / "a.txt", documents), eval=write(tmp_path / "b.txt", documents[90:]))
    assert texts(open_corpus(data, SMALL)) == (flat(documents[:90]), flat(documents[90:]))
    with pytest.raises(UserError, match=r"also in data\.eval"):
        open_corpus(Data(train=data.train, eval=data.train), SMALL)


def test_the_tokenizer_never_sees_held_out_text_and_samples_every_file(tmp_path, many_shards):
    for word in "zebra", "quokka", "jaguar":
        write(tmp_path / "a" / word, [f"A {word} {word} {word} {word} {number}." for number in range(900)])
    data = Data(train=str(tmp_path / "a"), eval=write(tmp_path / "b", ["wombat " * 900]))
    surfaces = open_corpus(data, TokenizerSettings(vocab_size=400, sample_mb=0.003)).tokenizer.surfaces
    assert {b" zebra", b" quokka", b" jaguar"} <= set(surfaces)
    assert b" wombat" not in surfaces


def test_a_store_is_reused_until_text_or_tokenizer_changes(tmp_path):
    path = tmp_path / "a.txt"
    data = Data(train=write(path, make_documents(50)))
    first = open_corpus(data, SMALL)
    manifest = first.train[0][1].folder / "store.json"
    written = manifest.stat().st_mtime_ns
    assert open_corpus(data, SMALL).identity() == first.identity()
    assert manifest.stat().st_mtime_ns == written
    assert open_corpus(data, TokenizerSettings(vocab_size=320)).identity() != first.identity()

    before = path.stat()
    path.write_text(path.read_text().replace("cat", "rat"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and date
    assert " rat " in "".join(texts(open_corpus(data, SMALL))[0])


def test_an_interrupted_preparation_keeps_its_finished_shards(tmp_path, many_shards, monkeypatch):
    documents, write_shard, calls = make_documents(300), prepare.write_shard, []

    def failing_once(target, *others):
        calls.append(target.name)
        if len(calls) == 4:
            raise OSError("No space left on device")
        write_shard(target, *others)

    monkeypatch.setattr(prepare, "write_shard", failing_once)
    data = Data(train=write(tmp_path / "a.txt", documents))
    with pytest.raises(OSError, match="No space"):
        open_corpus(data, SMALL)
    resumed = open_corpus(data, SMALL)
    assert [name for name, count in Counter(calls).items() if count > 1] == [calls[3]]
    assert resumed.identity() == open_corpus(Data(train=write(tmp_path / "b.txt", documents)), SMALL).identity()


def test_worker_processes_report_a_bad_file(tmp_path):
    (tmp_path / "a.txt").write_text("Some words.\n" * 200_000)
    (tmp_path / "b.txt").write_bytes(b"fine\ncaf\xe9\n")
    with pytest.raises(UserError, match=r"b\.txt, line 2"):
        open_corpus(Data(train=str(tmp_path)), SMALL)


def test_a_prepared_store_is_a_source_wherever_it_lies(tmp_path):
    made = open_corpus(Data(train=write(tmp_path / "a.txt", make_documents(80))), SMALL)
    expected, store = texts(made), made.train[0][1].folder.rename(tmp_path / "store")
    data = Data(train=str(store))
    assert texts(open_corpus(data, TokenizerSettings())) == expected

    other = open_corpus(Data(train=write(tmp_path / "b.txt", ["Other words.", "And more."])), SMALL).tokenizer
    with pytest.raises(UserError, match="another tokenizer"):
        open_corpus(data, other)
    (store / "train-00000/tokens.bin").write_bytes(b"\0\0")
    with pytest.raises(UserError, match="cut short"):
        texts(open_corpus(data, SMALL))
    (store / "store.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        open_corpus(data, SMALL)


def test_the_unigram_loss_matches_a_plain_count(text):
    corpus = open_corpus(Data(train=str(text)), SMALL)
    counts = Counter(np.concatenate([shard.tokens for shard in corpus.train[0][1].train]).tolist())
    total = counts.total() + 0.5 * corpus.tokenizer.vocabulary.size
    losses = [-math.log((counts[token] + 0.5) / total) for token in corpus.held_out[0].tokens.tolist()]
    assert corpus.unigram_loss() == pytest.approx(np.mean(losses))


def test_the_smallest_corpora(tmp_path):
    with pytest.raises(UserError, match="holds no text"):
        open_corpus(Data(train=write(tmp_path / "empty.txt", [" "])), SMALL)
    assert texts(open_corpus(Data(train=write(tmp_path / "one.txt", ["One line."])), SMALL)) == (["One line."], [])
    two = ["A longer line.", "A short one."]  # holding out either would cost too much of the text
    assert texts(open_corpus(Data(train=write(tmp_path / "two.txt", two)), SMALL)) == (two, [])


def test_a_books_held_out_text_is_more_than_its_headings(tmp_path):
    book = [part for n in range(20) for part in (f"CHAPTER {n}.", " ".join(make_documents(30, seed=n)))]
    _, held_out = texts(open_corpus(Data(train=write(tmp_path / "book.txt", book)), SMALL))
    assert sum(len(document) > 1000 for document in held_out) == 2
