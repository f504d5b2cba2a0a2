"""Models that transformers made, read by us."""

import json

import numpy as np
import pytest
import torch
import transformers

import plm_jax
from plm_jax.data.segment import sentences, word_starts
from plm_jax.saved import open_saved

from reference import TEXTS, inputs, largest_difference, load_whole


def auto_class(model):
    return transformers.AutoModel if "MiniLM" in model else transformers.AutoModelForMaskedLM


def test_logits_on_padded_and_full_length_input(model):
    ours = plm_jax.load(model)
    batch = inputs(transformers.AutoTokenizer.from_pretrained(model), ours.config.seq_len)
    difference = largest_difference(ours, load_whole(model, auto_class(model)), batch)
    print(f"\n{model}: largest difference {difference:.1e}")
    assert difference < 1e-3


def test_stored_tokens_are_theirs_and_markers_stay_text(model):
    ours, theirs = open_saved(model).tokenizer, transformers.AutoTokenizer.from_pretrained(model)
    for text in TEXTS[:3]:
        ids = np.concatenate(ours.encode_sentences([sentences(text, "en")])).tolist()
        assert [ours.vocabulary.cls, *ids, ours.vocabulary.sep] == theirs(text)["input_ids"]
    assert theirs("a", "b")["input_ids"].count(ours.vocabulary.sep) == ours.vocabulary.pair_separators + 1
    (ids,) = ours.encode(["a [MASK] [SEP] [PAD] <mask> </s> <s> <pad> b"])
    assert not set(ids.tolist()) & {*ours.vocabulary.special} - {ours.vocabulary.unknown}


def test_words_are_found_under_every_tokenizer(model):
    tokenizer, words = open_saved(model).tokenizer, ["the", "unbelievabilities", "of", "zyzzyvas", ".", "中国", "的"]
    (ids,) = tokenizer.encode([" ".join(words[:4]) + ".中国的"])
    starts = np.flatnonzero(word_starts([tokenizer.surfaces[index] for index in ids]))[1:]
    found = [tokenizer.decode(word.tolist()).strip() for word in np.split(ids, starts)]
    assert found[:5] == words[:5]
    assert found[5:] in (words[5:], ["中国的"])  # one piece may span both words


def test_import_then_export_loses_nothing(model, tmp_path):
    plm_jax.load(model).export(tmp_path)
    kind = getattr(transformers, json.loads((tmp_path / "config.json").read_text())["architectures"][0])
    original, exported = load_whole(model, kind), load_whole(tmp_path, kind)
    expected = original.state_dict()
    assert all(torch.equal(tensor, expected[name]) for name, tensor in exported.state_dict().items())
    assert open_saved(tmp_path).weights().keys() == open_saved(model).weights().keys()

    def settings(network):
        noise = {"_name_or_path", "architectures", "bos_token_id", "eos_token_id"}
        return {key: value for key, value in network.config.to_dict().items() if key not in noise}

    assert settings(original).items() <= settings(exported).items()
    before, after = (transformers.AutoTokenizer.from_pretrained(name) for name in (model, tmp_path))
    assert type(after) is type(before)
    assert after(TEXTS, TEXTS[::-1]) == before(TEXTS, TEXTS[::-1])


def test_fills(model):
    if "MiniLM" in model:
        pytest.skip("it has no token head")
    pipeline = transformers.pipeline("fill-mask", model)
    expected = pipeline(f"The capital of France is {pipeline.tokenizer.mask_token} today.")
    (found,) = plm_jax.load(model).fill_mask("The capital of France is [MASK] today.")
    assert [fill["id"] for fill in found] == [fill["token"] for fill in expected]
    assert [fill["score"] for fill in found] == pytest.approx([fill["score"] for fill in expected], rel=1e-3)


def test_added_words_reach_the_export(model, text, tmp_path):
    (tmp_path / "words.txt").write_text("Zyzzyva\ncroaks\nT细胞\n", "utf-8")
    settings = {"data.train": text, "tokenizer.add_words": tmp_path / "words.txt", "seq_len": 16, "batch_size": 4}
    settings |= {"data.held_out": 0}
    ours = plm_jax.load(plm_jax.train("continue", init=model, steps=1, out=tmp_path / "run", **settings))
    ours.export(tmp_path / "export")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    size, sample = len(transformers.AutoTokenizer.from_pretrained(model)), "A Zyzzyva croaks, 有 T细胞吗"
    ids = theirs(sample, add_special_tokens=False)["input_ids"]
    assert [index for index in ids if index >= size] == [size, size + 1, size + 2]
    assert theirs.convert_ids_to_tokens(ids[ids.index(size + 1) + 1]) == ","
    assert ours.tokenizer.encode([sample])[0].tolist() == ids
    assert largest_difference(ours, load_whole(tmp_path / "export"), inputs(theirs, 64)) < 1e-3
