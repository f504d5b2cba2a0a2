import json

import h5py
import jax
import numpy as np
import pytest
from scipy.special import expit

import plm_jax
from plm_jax import UserError
from plm_jax.data.word_tokenizer import WordTokenizer, spell
from plm_jax.models import bilm, softmax
from plm_jax.models.architecture import BiLmShape
from plm_jax.saved import open_saved

from support import experiment, logged, one_epoch, plm

WORDS = ["The", "naïve", "猫", "x" * 60, "."]


@pytest.fixture(scope="module")
def run(small, tmp_path_factory):
    return plm_jax.train("elmo", **small | {"steps": 40}, out=tmp_path_factory.mktemp("elmo") / "run")


@pytest.fixture(scope="module")
def published(run, tmp_path_factory):
    """In the authors' format, with weights large enough to reach the clips."""
    plm_jax.load(run).export(folder := tmp_path_factory.mktemp("published") / "elmo")
    rng = np.random.default_rng(0)
    with h5py.File(folder / "weights.hdf5", "r+") as file:
        file.visititems(
            lambda _, each: each.write_direct(rng.normal(0, 0.3, each.shape)) if hasattr(each, "shape") else None
        )
    return folder


def by_hand(folder, words):
    """The paper's equations, a word at a time, straight from the file."""
    options, file = json.loads((folder / "options.json").read_text()), h5py.File(folder / "weights.hdf5")
    vectors = []
    for own in [256], *(list(word.encode()[:48]) for word in words), [257]:
        characters, parts = file["char_embed"][()][[258, *own, 259] + [260] * (48 - len(own))], []
        for number, (size, _) in enumerate(options["char_cnn"]["filters"]):
            kernel, bias = file[f"CNN/W_cnn_{number}"][0], file[f"CNN/b_cnn_{number}"][()]
            parts.append(
                np.max([np.tensordot(characters[at : at + size], kernel, 2) for at in range(51 - size)], axis=0) + bias
            )
        x = np.concatenate(parts).clip(0)
        for layer in file["CNN_high_0"], file["CNN_high_1"]:
            gate = expit(x @ layer["W_carry"] + layer["b_carry"])
            x = gate * (x @ layer["W_transform"] + layer["b_transform"]).clip(0) + (1 - gate) * x
        vectors.append(x @ file["CNN_proj/W_proj"] + file["CNN_proj/b_proj"])
    directions = []
    for direction, order in enumerate((1, -1)):
        layers = [np.array(vectors)[::order]]
        for number in range(2):
            weights, cell, outputs = (
                file[f"RNN_{direction}/RNN/MultiRNNCell/Cell{number}/LSTMCell"],
                0,
                [0 * vectors[0]],
            )
            for x in layers[-1]:
                i, j, f, o = np.split(np.concatenate([x, outputs[-1]]) @ weights["W_0"] + weights["B"], 4)
                cell = np.clip(expit(f + 1) * cell + expit(i) * np.tanh(j), -3, 3)
                outputs.append(np.clip((expit(o) * np.tanh(cell)) @ weights["W_P_0"], -3, 3))
            layers.append(outputs[1:] + number * layers[-1])
        directions.append(np.array(layers)[:, ::order])
    return np.concatenate(directions, axis=-1)[:, 1:-1]


def test_word_vectors_equal_a_hand_calculation_whatever_came_before(published, tmp_path):
    model = plm_jax.load(published)
    model.embed([["Some", "other", "words"]], pooling="words")
    found = model.embed([["A", "batch", "mate"], WORDS], pooling="words")[1]
    assert found.shape == (3, 5, 32)
    np.testing.assert_allclose(found, by_hand(published, WORDS), atol=2e-3)

    (tmp_path / "texts.txt").write_text(f"The naïve猫 {'x' * 60}.\nTwo words\n", "utf-8")
    result = plm(
        "embed", published / "weights.hdf5", tmp_path / "texts.txt", "--pooling", "words", "--out", tmp_path / "a.npz"
    )
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(np.load(tmp_path / "a.npz")["0"], found, atol=2e-3)
    assert model.embed(["Two words"]).shape == (1, 32)


def test_an_encoder_gives_word_vectors_too(trained):
    assert plm_jax.load(trained).embed([WORDS[:3]], pooling="words")[0].shape == (3, 32)


def test_the_lstms_own_gradient_equals_autodiffs():
    rng, shape = np.random.default_rng(0), BiLmShape((), cell_clip=0.9, output_clip=1.2)
    inputs = [rng.normal(size=size).astype(np.float32) for size in ((9, 3, 20), (4, 20), (5, 4))]
    going, weights = rng.random((9, 3, 1)) < 0.7, rng.normal(size=(9, 3, 4))
    own, plain = (
        jax.grad(lambda *x, f=f: (f(shape, *x, going) * weights).sum(), (0, 1, 2))(*inputs)
        for f in (bilm.recur, bilm.recur.fun)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), own, plain)


def test_rows_hold_every_word_once_with_its_own_spelling(small, tmp_path):
    lines = [f"The cat sat on mät{number}. It purrs." for number in range(50)]
    (tmp_path / "text").write_text("\n".join(lines), "utf-8")
    setup = experiment(small | {"data.train": tmp_path / "text", "data.held_out": 0, "seq_len": 7}, "elmo")
    fields = {
        name: np.concatenate([each[name] for each in one_epoch(setup)]) for name in ("ids", "segments", "spellings")
    }
    ids, spellings = (fields[name][fields["segments"] > 0] for name in ("ids", "spellings"))
    words = [word for line in lines for word in line.replace(".", " .").split()]
    np.testing.assert_array_equal(spellings[ids > 1], spell(words))
    assert (ids == 2).sum() == 50  # each rare word is <UNK> as a target
    assert ((ids == 0).sum(), setup.corpus.tokenizer.decode([3])) == (100, " .")
    assert (np.diff(fields["segments"]) > 0).tolist() == ((fields["ids"] == 0) & (fields["segments"] > 0))[
        :, 1:
    ].tolist()


def test_the_sampled_loss_estimates_the_full_one():
    rng = np.random.default_rng(0)
    x, table, targets = rng.normal(size=(64, 8)), rng.normal(0, 0.2, (5000, 8)), rng.zipf(1.5, 64) % 5000
    bias = -np.log(np.arange(1, 5001))
    full = softmax.summed_cross_entropy(x, table, bias, targets, np.ones(64)) / 64
    dice = (np.arange(500) + rng.random(500)) / 500
    sampled = softmax.summed_cross_entropy(x, table, bias, targets, np.ones(64), dice) / 64
    assert float(sampled) == pytest.approx(float(full), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "frozen"), [("classify", True), ("tag", False)])
def test_a_task_learns_its_own_mix_over_a_frozen_or_tuned_network(run, labelled, tmp_path, task, frozen):
    tuned = plm_jax.train(
        task, init=run, data={"train": labelled[task]}, optimizer={"frozen": frozen}, steps=150, out=tmp_path / "run"
    )
    before, after = open_saved(run).weights(), open_saved(tuned).weights()
    assert np.ptp(after["mix/weights"]) > 0
    assert {np.array_equal(after[name], array) for name, array in before.items() if name.startswith("backbone")} == {
        frozen
    }
    assert plm_jax.load(tuned).evaluate()["accuracy"] > (0.5 if frozen else 0.9)


@pytest.mark.slow
def test_published_weights_go_on_training_with_a_new_vocabulary(published, text, labelled, tmp_path):
    with pytest.raises(UserError, match="has no softmax"):
        plm_jax.load(published).evaluate(text)
    tuned = plm_jax.train(
        "classify", init=published, data={"train": labelled["classify"]}, steps=1, out=tmp_path / "task"
    )
    assert experiment({"init": published, "data.train": text}, "elmo").corpus.tokenizer.known > 20
    settings = {"init": tuned, "data.train": text, "seq_len": 32, "batch_size": 12, "out": tmp_path / "run"}
    plm_jax.train("elmo", **settings, steps=3)
    run = plm_jax.train("elmo", **settings, steps=20)
    assert b" purrs" in plm_jax.load(run).tokenizer.surfaces
    assert logged(run)[-1]["eval/perplexity"] < logged(run)[0]["eval/perplexity"]


def test_words_and_pieces_are_not_mixed_up(small, run, tmp_path):
    (store,) = plm_jax.prepare("fast", **small)
    with pytest.raises(UserError, match="reads whole words"):
        experiment(small | {"data.train": store}, "elmo")
    with pytest.raises(UserError, match="reads whole words"):
        experiment(small | {"tokenizer.path": run})
    (tmp_path / "vocab.txt").write_bytes("\ufeff<S>\r\n</S>\r\n<UNK>\r\nThe\r\n".encode())
    tokenizer = experiment(small | {"tokenizer.path": tmp_path / "vocab.txt"}, "elmo").corpus.tokenizer
    assert isinstance(tokenizer, WordTokenizer)
    assert tokenizer.encode(["The"])[0].tolist() == [3]
