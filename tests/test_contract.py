"""What every objective must do. Registering one is enough to bring it here."""

import functools
import re
import shutil
from fractions import Fraction

import jax
import numpy as np
import pytest

import plm_jax
from plm_jax.data.batches import Batches, Split
from plm_jax.experiment import lay_out
from plm_jax.folder import RunFolder
from plm_jax.objective import objectives, summarize
from plm_jax.step import gradient, micro_batch

from support import (
    assert_identical,
    batch_at,
    experiment,
    logged,
    make_conversations,
    write_graph,
    write_jsonl,
    write_scenes,
)

# Tasks share the heads in which the two encoders differ, and a method's own tests train its other network.
COVERED = {("regress", "classic"), ("tag", "classic"), ("span", "modern"), ("choice", "modern")}
COVERED |= {
    ("bert", "modern"),
    ("classify", "modern"),
    ("structbert", "classic"),
    ("elmo", "classic"),
    ("elmo", "modern"),
    ("electra", "classic"),
    ("gpt", "modern"),
    ("sase", "classic"),
    ("kepler", "classic"),
    ("dialogue", "modern"),
    ("uniter", "classic"),
    ("km-bart", "classic"),
}
CASES = [(name, style) for name in objectives() for style in ("classic", "modern") if (name, style) not in COVERED]
CASES += [("elmo", "elmo"), ("choice", "gpt2")]
SLOW = {"structbert", "electra", "elmo", "kepler", "dialogue", "uniter", "km-bart", "sase", "choice", "span", "regress"}
CASES = [pytest.param(case, marks=[pytest.mark.slow] * (case[0] in SLOW)) for case in CASES]
SLOW_LEARNERS = dict.fromkeys(("mlm", "bert", "structbert", "electra", "kepler", "choice", "classify"), 800)  # steps
OWN_FILES = {"kepler": write_graph, "uniter": write_scenes, "km-bart": write_scenes}
OWN_FILES["dialogue"] = lambda folder: {"data.train": write_jsonl(folder / "chats.jsonl", make_conversations(600))}


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def overrides(request, small, labelled, tmp_path_factory):
    name, style = request.param
    own = {"objective.name": name, "model.style": style} | ({"objective.samples": 16} if name == "elmo" else {})
    if name in labelled:
        (store,) = plm_jax.prepare("elmo" if style == "elmo" else "roberta", **small)
        own |= {"data.train": labelled[name], "tokenizer.path": store}
    if name in OWN_FILES:
        own |= OWN_FILES[name](tmp_path_factory.mktemp(name))
    return small | own


@pytest.fixture(scope="module")
def case(overrides):
    setup = experiment(overrides | {"seq_len": 64}, "roberta")  # long enough for rows to be shared
    trainer, _ = lay_out(setup)
    return setup, trainer, trainer.initial_state(0)["params"]


@functools.partial(jax.jit, static_argnums=0)
def gradient_of(objective, params, batch):
    return gradient(objective, params, batch, 0.5)


def test_the_loss_is_finite_and_reaches_every_parameter(case):
    setup, trainer, params = case
    grads, terms = gradient_of(trainer.objective, params, batch_at(setup, 1))
    assert 0 < summarize(terms)["loss"] < 100
    for path, grad in jax.tree.leaves_with_path(grads):
        assert np.isfinite(grad).all(), path
        # Softmax ignores a shift that all keys share, so without rotation their bias has no gradient in theory.
        # The same goes for a bias that all positions or choices share.
        assert np.abs(grad).max() > 0 or re.search(r"(key|classifier)'\]\['bias", jax.tree_util.keystr(path)), path


def test_the_gradient_is_the_same_under_any_split(case):
    """Dropout is on, and five micro-batches of three rows end in one that is all filler."""
    setup, trainer, params = case
    whole, terms = gradient_of(trainer.objective, params, batch_at(setup, 3))
    batch = batch_at(setup, 3, Split(Fraction(1, 5)))
    split, split_terms = gradient_of(trainer.objective, params, batch)
    assert summarize(split_terms) == pytest.approx(summarize(terms), rel=1e-5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6), whole, split)


def test_a_batch_without_targets_contributes_zero(case):
    setup, trainer, params = case
    batches = Batches(setup.streams[-1], 0)
    grads, terms = gradient_of(trainer.objective, params, batches.in_order(batches.once_through(), Split()))
    assert summarize(terms)["loss"] == 0
    assert all((grad == 0).all() for grad in jax.tree.leaves(grads))


def test_a_packed_document_equals_itself_alone(case):
    setup, trainer, params = case
    params = jax.tree.map(lambda array: array * 5 if array.ndim == 2 else array, params)  # so that attention matters
    fields = next(iter(micro_batch(batch_at(setup, 1)).values()))
    segments = fields["segments"]
    if "parts" in fields:  # each text of an example is a document
        segments = np.cumsum(fields["ids"] == setup.objective.vocabulary.cls, axis=1) * (segments > 0)
    inputs = fields.get("spellings", fields["ids"])
    inputs = inputs[:, :, 0] if "used" in fields else inputs  # the first of the choices
    assert (segments == 2).any()
    alone, alone_segments = np.zeros_like(inputs), np.zeros_like(segments)
    for row in range(len(inputs)):
        document = inputs[row, segments[row] == 2]
        alone[row, : len(document)], alone_segments[row, : len(document)] = document, 1

    @jax.jit
    def encode(inputs, segments):
        return trainer.objective.apply({"params": params}, method=lambda module: module.backbone(inputs, segments))

    packed, expected = encode(inputs, segments), encode(alone, alone_segments)
    np.testing.assert_allclose(packed[..., segments == 2, :], expected[..., alone_segments == 1, :], atol=2e-5)


def test_it_learns_a_tiny_corpus_and_resumes_exactly(overrides, tmp_path):
    """The copy is what a kill before the last save leaves. It goes on in the middle of a late epoch."""
    name = overrides["objective.name"]
    steps, rate = SLOW_LEARNERS.get(name, 300), 2e-3 if name in ("choice", "classify") else 5e-3
    overrides = overrides | {"steps": steps, "optimizer.lr": rate, "checkpoint.every": steps - 13, "log.every": 5}
    unbroken = plm_jax.train("roberta", **overrides, out=tmp_path / "unbroken")
    assert logged(unbroken)[-1]["eval/loss"] < 0.45 * logged(unbroken)[0]["loss"]
    assert experiment(overrides, "roberta").epochs_per_step * (steps - 13) > 1  # the stop comes after the first epoch
    broken = shutil.copytree(unbroken, tmp_path / "broken")
    shutil.rmtree(broken / f"checkpoints/{steps}")
    assert RunFolder(broken).last_step() == steps - 13
    assert_identical(plm_jax.train("roberta", **overrides, out=broken), unbroken)
