"""Models trained here from scratch, read by transformers."""

import pytest
import transformers

import plm_jax

from reference import TEXTS, inputs, largest_difference, load_whole

CASES = {
    "fast": ("fast", {}),
    "fast without a window": ("fast", {"model.window": None}),
    "roberta": ("roberta", {}),
    "bert": ("bert", {}),
    "lower case": ("roberta", {"tokenizer.lowercase": True}),
}


@pytest.fixture(scope="module", params=CASES)
def pair(request, text, tmp_path_factory):
    preset, changes = CASES[request.param]
    folder = tmp_path_factory.mktemp("scratch")
    sizes = {"model.layers": 2, "model.width": 32, "model.heads": 2, "tokenizer.vocab_size": 400, "seq_len": 32}
    schedule = {"batch_size": 12, "steps": 60, "optimizer.lr": 0.01, "data.held_out": 0.1}
    ours = plm_jax.load(plm_jax.train(preset, data={"train": text}, out=folder / "run", **sizes | schedule | changes))
    ours.export(folder / "export")
    return ours, folder / "export"


def test_ids_of_texts_and_pairs(pair):
    ours, theirs = pair[0].tokenizer, transformers.AutoTokenizer.from_pretrained(pair[1])
    vocabulary, encoded = ours.vocabulary, [ids.tolist() for ids in ours.encode([f" {text}" for text in TEXTS])]
    assert theirs(TEXTS)["input_ids"] == [[vocabulary.cls, *ids, vocabulary.sep] for ids in encoded]
    both = theirs(TEXTS[0], TEXTS[1])
    assert both["input_ids"] == [vocabulary.cls, *encoded[0], vocabulary.sep, *encoded[1], vocabulary.sep]
    if pair[0].config.model.style == "classic":
        assert both["token_type_ids"] == [0] * (len(encoded[0]) + 2) + [1] * (len(encoded[1]) + 1)
    assert [theirs.pad_token_id, theirs.mask_token_id] == [vocabulary.pad, vocabulary.mask]


def test_logits(pair):
    ours, folder = pair
    batch = inputs(transformers.AutoTokenizer.from_pretrained(folder), 512)
    assert largest_difference(ours, load_whole(folder), batch) < 1e-3


@pytest.mark.parametrize(
    "sentence", ["The dog [MASK] in the garden.", "[MASK] owl hoots.", "The cat purrs[MASK]", "猫[MASK]叫"]
)
def test_fills(pair, sentence):
    expected = transformers.pipeline("fill-mask", pair[1])(sentence)
    (found,) = pair[0].fill_mask(sentence)
    assert [fill["id"] for fill in found] == [fill["token"] for fill in expected]
    assert [fill["score"] for fill in found] == pytest.approx([fill["score"] for fill in expected], rel=1e-3)
