import io

import numpy as np
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from plm_jax.data.segment import MAX_SENTENCE, sentences, word_starts
from plm_jax.data.sentencepiece_tokenizer import SentencePieceTokenizer
from plm_jax.data.tokenizer_training import train_tokenizer
from plm_jax.errors import UserError
from plm_jax.settings import TokenizerSettings

from support import make_documents

LINES = [line for document in make_documents(200) for line in document.split("\n")]
AWKWARD = "한국어 Привет Straße ＡＢ，。 e\u0301 é  two\tspaces 😀 हिन्दी ภาษา [MASK] [SEP] <s>"
ANY_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="▁"))


def trained(**settings):
    return train_tokenizer(iter(LINES), TokenizerSettings(vocab_size=400, **settings))


def foreign(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, vocab_size=60, minloglevel=2, **options
    )
    return model.getvalue()


def load(model):
    return SentencePieceTokenizer({"tokenizer.model": model})


def round_trip(tokenizer, text):
    return tokenizer.decode(tokenizer.encode([text])[0].tolist())


@pytest.fixture(scope="module")
def tokenizer():
    return trained()


@given(ANY_TEXT | st.just(AWKWARD))
def test_any_text_comes_back_and_spells_no_special_token(tokenizer, text):
    assert round_trip(tokenizer, text) == text
    assert not np.isin(tokenizer.encode([text])[0], tokenizer.vocabulary.special).any()


@given(st.lists(st.sampled_from([*LINES[:5], "你好。", "好吗？", " ", "  ", AWKWARD, "Dr. Who."]), min_size=1))
def test_sentence_by_sentence_gives_sentencepieces_own_ids(tokenizer, parts):
    text = "".join(parts).strip() or "a"
    reference = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.files["tokenizer.model"])
    encoded = tokenizer.encode_sentences([split := sentences(text, "en")])
    assert np.concatenate(encoded).tolist() == reference.encode(text)
    assert [reference.decode(ids.tolist()).strip() for ids in encoded] == [sentence.strip() for sentence in split]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("lowercase", " é e\u0301 ａ， 한국 हिन्दी"),
        ("strip_accents", " E e Ａ， 한국 हिन्दी"),
        ("fold_compatible", " É e\u0301 A, 한국 हिन्दी"),
    ],
)
def test_case_accents_and_width_are_separate_and_travel_with_the_model(setting, expected):
    reloaded = SentencePieceTokenizer(trained(**{setting: True}).files)
    assert round_trip(reloaded, " É e\u0301 Ａ， 한국 हिन्दी") == expected


def test_a_users_model_keeps_its_ids_and_its_markers_stay_text():
    model = foreign(user_defined_symbols=["<mask>", "<pad>"])
    reference, tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model), load(model)
    vocabulary = tokenizer.vocabulary
    assert [vocabulary.cls, vocabulary.sep, vocabulary.mask, vocabulary.pad] == reference.piece_to_id(
        ["<s>", "</s>", "<mask>", "<pad>"]
    )
    assert tokenizer.encode([" The  cat purrs."])[0].tolist() == reference.encode("The  cat purrs.")
    assert vocabulary.mask in reference.encode("a <mask>")
    assert vocabulary.mask not in tokenizer.encode(["a <mask>"])[0]


def test_unusable_tokenizers_are_explained():
    with pytest.raises(UserError, match=r"no \[PAD\] or <pad> piece"):
        load(foreign())
    with pytest.raises(UserError, match="not a SentencePiece model"):
        load(b'{"model": "BPE"}')
    with pytest.raises(UserError, match="vocab_size=300 is too small"):
        train_tokenizer(iter(map(chr, range(0x4E00, 0x5000))), TokenizerSettings(vocab_size=300))


@pytest.mark.parametrize(
    "expected",
    [
        ["Dr. Smith met Mr. J. Doe.", " It was fine."],
        ["今天天气很好。", "我们去公园吧！", "好吗？"],
        ["これはペンです。", "あれは本です。"],
        ["यह एक वाक्य है।", " यह दूसरा है।"],
        ["ภาษาไทยเป็นภาษาที่สวยงาม", " ฉันชอบกินข้าวกับเพื่อน ๆ ทุกวัน", " วันนี้อากาศดี"],
    ],
)
def test_sentences_in_five_scripts(expected):
    assert sentences("".join(expected).strip(), "en") == expected


@given(st.lists(ANY_TEXT.map(lambda text: " ".join(text.splitlines()).strip()).filter(bool), min_size=1))
def test_sentences_lose_nothing(lines):
    assert "".join(sentences("\n".join(lines), "en")) == " ".join(lines)


@pytest.mark.parametrize("line", ["word " * 30_000 + "end", "字" * 50_000])
def test_an_endless_sentence_is_cut_and_not_lost(line):
    parts = sentences(line, "en")
    assert max(map(len, parts)) <= MAX_SENTENCE
    assert "".join(parts) == line


@pytest.mark.parametrize(
    "words",
    [[" The", " unbelievable", " cat", "."], ["今天", "天气", "很好", "。"], ["これ", "は", "ペン", "です"],
     ["ฉัน", "ชอบ", "กิน", "ข้าว"], [" यह", " एक", " वाक्य", "।"], [" a", " 😀", " zebra"]],
)  # fmt: skip
def test_words_in_any_script_even_from_byte_pieces(tokenizer, words):
    ids = tokenizer.encode(["".join(words)])[0]
    starts = word_starts([tokenizer.surfaces[index] for index in ids])
    assert [tokenizer.decode(word.tolist()) for word in np.split(ids, np.flatnonzero(starts)[1:])] == words
