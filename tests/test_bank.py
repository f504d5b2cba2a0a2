"""The sentence bank: what goes into it, how it is built, and what a search returns."""

import json
import shutil

import numpy as np
import pytest

import plm_jax
from plm_jax import UserError
from plm_jax.data import staging
from plm_jax.files import write_record
from plm_jax.selftrain import bank as banks
from plm_jax.selftrain import index, retrieval
from plm_jax.selftrain.bank import Bank, sentence_key
from plm_jax.selftrain.encoder import SentenceEncoder

from support import make_records


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


def bank_of(folder, vectors, shard=700):
    counts = {}
    for start in range(0, len(vectors), shard):
        own = vectors[start : start + shard]
        banks.write_shard(folder / f"shard-{start}", [f"句子 {start + row}" for row in range(len(own))], own)
        counts[f"shard-{start}"] = len(own)
    write_record(folder / banks.MANIFEST, {"width": vectors.shape[1], "blocks": banks.plan_blocks(counts)})
    bank = Bank(folder)
    for block in bank.missing_indexes():
        bank.write_index(block)
    return bank


def all_sentences(folder):
    return Bank(folder).sentences(np.arange(len(Bank(folder))))


@pytest.fixture(scope="module")
def vectors():
    dice = np.random.RandomState(0)
    return unit(dice.randn(40, 16).repeat(200, axis=0) + 0.5 * dice.randn(8000, 16)).astype("f2").astype("f4")


@pytest.fixture
def prepare(trained, tmp_path):
    def build(text, **changes):
        settings = {"data.bank": text, "bank.encoder": trained, "data.store": tmp_path / "banks"}
        return plm_jax.prepare("sentaugment", **settings | changes)

    return build


def test_exact_blocks_together_equal_brute_force(vectors, tmp_path, monkeypatch):
    monkeypatch.setattr(banks, "BLOCK", 3000)
    bank, queries = bank_of(tmp_path, vectors), vectors[[5, 4000, 7999]]
    assert len(list(tmp_path.glob("*.faiss"))) == 3
    for query, hits in zip(queries, bank.search(queries, 50), strict=True):
        np.testing.assert_allclose(vectors[hits] @ query, np.sort(vectors @ query)[:-51:-1], atol=1e-6)
    assert bank.sentences(np.array([7999, 0, 700])) == ["句子 7999", "句子 0", "句子 700"]


@pytest.mark.parametrize("most_exact", [100, 10_000])
def test_hits_are_real_distinct_and_in_order_however_many_are_asked_for(vectors, tmp_path, monkeypatch, most_exact):
    monkeypatch.setattr(index, "MOST_EXACT", most_exact)
    bank = bank_of(tmp_path, vectors)
    assert (bank.index_path(0).stat().st_size < vectors.nbytes / 2) == (most_exact == 100)
    for query, hits in zip(vectors[::999], bank.search(vectors[::999], 100), strict=True):
        assert len(np.intersect1d(hits, np.argsort(-vectors @ query)[:100])) >= 95
    (hits,) = bank.search(vectors[:1], 9000)
    assert sorted(hits) == list(range(8000))
    assert (np.diff(vectors[hits] @ vectors[0]) < 1e-6).all()


def test_queries_take_turns_and_barred_sentences_are_made_up_for(vectors, tmp_path):
    bank, queries, shares = bank_of(tmp_path, vectors), vectors[[0, 4000]], np.array([0.75, 0.25])
    barred = {f"句子 {number}" for number in range(0, 8000, 2)}.__contains__

    def found(wanted, rankings=None):
        return list(
            retrieval.retrieve(bank, rankings or retrieval.nearest(bank, queries, shares, wanted), wanted, barred)
        )

    numbers = np.array(found(80))
    assert (numbers % 2 == 1).all()
    assert 52 <= (numbers < 200).sum() <= 68
    assert 12 <= (numbers // 200 == 20).sum() <= 28
    for wanted in 5000, 9000:
        assert sorted(found(wanted)) == list(range(1, 8000, 2))
    assert len({number // 200 for number in found(400, retrieval.at_random(bank, 0, 400))}) == 40


def test_many_queries_on_one_topic_do_not_multiply_the_hits(vectors, tmp_path, monkeypatch):
    monkeypatch.setattr(retrieval, "_MOST_HITS", 0)
    bank, sizes = bank_of(tmp_path, vectors), []
    rankings = (sizes.append(len(r)) or r for r in retrieval.nearest(bank, vectors[:200], np.full(200, 1 / 200), 3000))
    found = retrieval.retrieve(bank, rankings, 3000, lambda text: False)
    assert len(found) == 3000
    assert set(found) >= set(range(200))
    assert max(sizes) <= 4 * 3000


def test_the_three_kinds_of_query():
    def queries(kind):
        return retrieval.make_queries(kind, np.eye(3, dtype=np.float32), ["x", "x", "y"])

    np.testing.assert_allclose(queries("all-average")[0], [[3**-0.5] * 3], rtol=1e-6)
    np.testing.assert_allclose(queries("label-average")[0], [[2**-0.5, 2**-0.5, 0], [0, 0, 1]], rtol=1e-6)
    np.testing.assert_allclose(queries("label-average")[1], [2 / 3, 1 / 3])
    np.testing.assert_allclose(queries("per-sentence")[0], np.eye(3))


def test_sifting_keeps_what_is_worded_like_the_task(trained):
    task = [f"Page 1 in the {place}" for place in ("garden", "forest", "market")]
    pool = {
        5: "The cat purrs in the garden",
        6: "Page 7 in the library",
        7: "The owl hoots",
        8: "Page 3",
        9: "in the cow",
    }
    assert set(retrieval.sift(pool, task, plm_jax.load(trained).tokenizer, 2)) == {6, 8}


def test_sentences_are_the_same_whatever_their_case_spacing_and_punctuation():
    assert sentence_key("I do n't like it .") == sentence_key("i don’t LIKE it!")
    assert sentence_key("好，ＯＫ。") == sentence_key("好,ok")
    assert sentence_key("A -LRB- good -RRB- film") == sentence_key("A (good) film")
    assert sentence_key("काम") != sentence_key("कम")


def test_text_is_split_and_deduplicated_across_files_and_embedded(prepare, trained, tmp_path):
    (tmp_path / "text").mkdir()
    (tmp_path / "text/a.txt").write_text("The cat purrs. The dog barks.\n* * *\n猫在叫。狗也在叫。\n", "utf-8")
    (tmp_path / "text/b.csv").write_text("id,Text\r\n1,the DOG barks\r\n2,The owl hoots.\r\n", "utf-8-sig")
    (folder,) = prepare(tmp_path / "text")
    expected = ["The cat purrs.", "The dog barks.", "猫在叫。", "狗也在叫。", "The owl hoots."]
    assert all_sentences(folder) == expected
    vectors = plm_jax.load(trained).embed(expected, normalize=True)
    np.testing.assert_allclose(Bank(folder).vectors(np.arange(5)), vectors, atol=0.03)
    assert all_sentences(prepare(tmp_path / "text", **{"bank.split": False})[0])[0] == "The cat purrs. The dog barks."
    with pytest.raises(UserError, match=r"no column 'body'.* with bank\.text"):
        prepare(tmp_path / "text", **{"bank.text": "body"})


def test_parts_share_the_shards_and_only_what_is_missing_is_made(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "PART_BYTES", 2000)
    embedded, embed = [], SentenceEncoder.__call__
    monkeypatch.setattr(SentenceEncoder, "__call__", lambda self, texts: embedded.extend(texts) or embed(self, texts))
    texts = [record["text"] for record in make_records("classify", 120)]
    (text := tmp_path / "text.txt").write_text("\n".join(texts))
    assert prepare(text, part="1/2") == []
    (folder,) = prepare(text, part="0/2")
    assert sorted(embedded) == sorted(set(texts)) == sorted(all_sentences(folder))

    embedded.clear()
    second, manifest = (folder / "shard-00001/sentences.txt").read_text(), (folder / "bank.json").read_text()
    (folder / "shard-00001/vectors").write_bytes(b"cut")
    with pytest.raises(UserError, match="shard-00001 is damaged"):
        Bank(folder).vectors(np.arange(len(Bank(folder))))
    shutil.rmtree(folder / "shard-00001")
    assert prepare(text) == prepare(text) == [folder]
    assert embedded == second.splitlines()
    assert (folder / "bank.json").read_text() == manifest

    moved = folder.rename(tmp_path / "moved")
    assert prepare(moved, **{"bank.encoder": None}) == [moved]
    (moved / "bank.json").write_text(json.dumps(json.loads(manifest) | {"encoder_digest": "other"}))
    with pytest.raises(UserError, match="gives other vectors"):
        prepare(moved)
