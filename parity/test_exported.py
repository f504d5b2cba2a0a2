"""Models trained here from scratch, read by transformers."""

import pytest
import transformers

import plm_jax

from reference import TEXTS, inputs, largest_difference, load_whole

pytestmark = pytest.mark.usefixtures("quick_compiling")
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
    if pair[0].config.tokenizer.lowercase and "[MASK]叫" in sentence:
        pytest.xfail("transformers' SentencePiece backend puts a space before whatever follows a mask")
    expected = transformers.pipeline("fill-mask", pair[1])(sentence)
    (found,) = pair[0].fill_mask(sentence)
    assert [fill["id"] for fill in found] == [fill["token"] for fill in expected]
    assert [fill["score"] for fill in found] == pytest.approx([fill["score"] for fill in expected], rel=1e-3)


@pytest.mark.parametrize(
    ("preset", "name"), [("fast", "google-bert/bert-base-uncased"), ("roberta", "FacebookAI/roberta-base")]
)
def test_a_new_model_with_a_published_tokenizer(preset, name, text, tmp_path):
    original = transformers.AutoTokenizer.from_pretrained(name)
    original.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "tokenizer/tokenizer_config.json").write_text('{"model_max_length": 512}')  # as on the hub
    sizes = {"model.layers": 1, "model.width": 8, "seq_len": 16, "batch_size": 4, "steps": 1, "data.held_out": 0}
    sources = {"data.train": text, "tokenizer.path": tmp_path / "tokenizer"}
    plm_jax.load(plm_jax.train(preset, **sizes | sources, out=tmp_path / "run")).export(tmp_path / "export")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert exported(TEXTS)["input_ids"] == original(TEXTS)["input_ids"]
    assert (exported.mask_token_id, exported.pad_token_id) == (original.mask_token_id, original.pad_token_id)
