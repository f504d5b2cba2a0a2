"""Export and import, without transformers. The parity checks compare with it."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import plm_jax
from plm_jax import UserError
from plm_jax.data.segment import sentences
from plm_jax.data.tokenizer import load_tokenizer
from plm_jax.saved import open_saved

from support import arguments, logged, plm
from test_tokenizer import ANY_TEXT, AWKWARD, LINES


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    assert plm("export", trained, folder).returncode == 0
    return folder


@pytest.fixture(scope="module")
def bert(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    plm_jax.load(plm_jax.train("bert", **small, out=folder / "run")).export(folder / "export")
    return folder / "export"


@pytest.fixture
def edited(bert, tmp_path):
    def edit(config=None, weights=lambda tensors: tensors):
        folder = shutil.copytree(bert, tmp_path / "edited", dirs_exist_ok=True)
        (folder / "config.json").write_text(json.dumps(json.loads((bert / "config.json").read_text()) | (config or {})))
        safetensors.numpy.save_file(weights(tensors_of(bert)), folder / "model.safetensors")
        return folder

    return edit


def tensors_of(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def test_an_export_loads_back_as_the_same_model(trained, exported, text):
    ours, theirs = open_saved(trained).weights(), open_saved(exported).weights()
    assert ours.keys() == theirs.keys()
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)
    run, folder = plm_jax.load(trained), plm_jax.load(exported, seq_len=32)
    assert folder.evaluate(text) == pytest.approx(run.evaluate(text), abs=1e-3)
    assert folder.fill_mask("[MASK] owl [MASK] in the[MASK]") == run.fill_mask("[MASK] owl [MASK] in the[MASK]")
    assert len({path.stat().st_mode for path in exported.iterdir()}) == 1
    assert str(trained.parent) not in "".join(path.read_text(errors="ignore") for path in exported.iterdir())


@given(ANY_TEXT | st.sampled_from([AWKWARD, *LINES[:9], "  The cat", "cat  "]))
def test_the_exported_tokenizer_gives_sentencepieces_ids(exported, text):
    converted = tokenizers.Tokenizer.from_file(str(exported / "tokenizer.json"))
    converted.encode_special_tokens = True
    reference = sentencepiece.SentencePieceProcessor(model_file=str(exported / "tokenizer.model"))
    assert converted.encode(text).ids == [2, *reference.encode(text), 3]


def test_a_published_tokenizer_keeps_sentences_apart_and_markers_as_text(exported):
    tokenizer = load_tokenizer(exported)
    parts = sentences("The cat purrs. 你好。好吗？ A [MASK] [SEP] here.", "en")
    encoded = tokenizer.encode_sentences([parts])
    assert [tokenizer.decode(ids.tolist()) for ids in encoded] == [" " + parts[0], *parts[1:]]
    assert not np.isin(np.concatenate(encoded), tokenizer.vocabulary.special).any()


def test_an_export_overwrites_nothing(trained, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(UserError, match="not empty"):
        plm_jax.load(trained).export(tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_heads_that_a_run_does_not_use_pass_through_it(bert, text, tmp_path):
    overrides = {"init": bert, "data.train": text, "seq_len": 32, "batch_size": 12, "steps": 2, "out": tmp_path / "run"}
    assert "Held-out loss: " in plm("train", "continue", *arguments(overrides)).stderr
    plm_jax.load(tmp_path / "run").export(tmp_path / "again")
    before, after = tensors_of(bert), tensors_of(tmp_path / "again")
    assert before.keys() == after.keys()
    unchanged = {name for name in before if np.array_equal(before[name], after[name])}
    assert unchanged == {name for name in before if "pooler" in name or "seq_relationship" in name}


def test_a_missing_head_is_listed_and_trained_but_never_used_untrained(edited, text, tmp_path, capsys):
    folder = edited(weights=lambda all: {k.removeprefix("bert."): v for k, v in all.items() if "cls." not in k})
    with pytest.raises(UserError, match="has no token_head"):
        plm_jax.load(folder).fill_mask("The [MASK].")
    with pytest.raises(UserError, match="has no token_head"):
        plm_jax.load(folder).evaluate(text)
    run = plm_jax.train(
        "continue", init=folder, data={"train": text}, seq_len=32, batch_size=12, steps=2, out=tmp_path / "run"
    )
    assert "has no token_head, so that starts untrained" in capsys.readouterr().err
    assert logged(run)[-1]["step"] == 2


def test_older_names_bfloat16_and_shards_are_read(bert, edited):
    def older(name):
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "predictions.bias", "predictions.decoder.bias"
        )

    folder = edited(weights=lambda all: {older(name): tensor.astype(jnp.bfloat16) for name, tensor in all.items()})
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"any": "part.safetensors"}}))
    found, expected = open_saved(folder).weights(), open_saved(bert).weights()
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name], expected[name].astype(jnp.bfloat16).astype(np.float32)) for name in found)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5"}, "is a 't5' model.*bert, roberta"),
        ({"auto_map": {"AutoModel": "evil.Model"}}, "brings its own code"),
        ({"hidden_act": "gelu_new"}, "hidden_act='gelu_new'"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"num_hidden_layers": 3}, r"bert\.encoder\.layer\.2\.attention\.self\.query\.weight is missing"),
        ({"num_hidden_layers": 1}, r"no place for, such as bert\.encoder\.layer\.1"),
        ({"intermediate_size": 64}, r"intermediate\.dense\.weight is \(128, 32\), not \(64, 32\)"),
        ({"vocab_size": 100}, "tokenizer of 400 ids, and a table of only 100"),
    ],
)
def test_a_model_that_cannot_be_computed_exactly_is_refused(edited, config, message):
    with pytest.raises(UserError, match=message):
        open_saved(edited(config)).weights()


def test_damaged_pickled_and_unreachable_models_are_explained(edited):
    folder = edited()
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(UserError, match="is damaged"):
        open_saved(folder).weights()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="can run code"):
        open_saved(folder).weights()
    with pytest.raises(UserError, match="'nobody/nothing' is not a folder here, and could not be downloaded"):
        open_saved("nobody/nothing")
