import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import plm_jax
from plm_jax import UserError
from plm_jax.generate import Decoding, next_token
from plm_jax.models import softmax
from plm_jax.optim import learning_rate
from plm_jax.settings import OptimizerSettings
from plm_jax.tasks.decoder import other_order

from support import batch_at, experiment, logged, plm, write_jsonl


@pytest.fixture(scope="module")
def run(small, tmp_path_factory):
    changes = {"steps": 300, "optimizer.lr": 0.003, "model.dropout": 0, "model.window": 8, "objective.name": "gpt"}
    return plm_jax.train("fast", **small | changes, out=tmp_path_factory.mktemp("gpt") / "run")


@pytest.mark.parametrize("accelerated", [False, True])
def test_the_chunked_loss_and_its_gradient_equal_the_plain_ones(monkeypatch, accelerated):
    monkeypatch.setattr(softmax, "_MOST_TOKENS", 1 if accelerated else 8)
    monkeypatch.setattr(softmax, "_accelerated", lambda: accelerated)
    rng = np.random.default_rng(0)
    x, table, bias = (rng.normal(size=shape).astype(np.float32) for shape in ((29, 6), (50, 6), 50))
    targets, weights = rng.integers(0, 50, 29), rng.random(29, np.float32)

    def plain(x, table, bias, targets, weights):
        return optax.softmax_cross_entropy_with_integer_labels(x @ table.T + bias, targets) @ weights

    def results(loss):
        scaled = lambda *inputs: 3 * loss(*inputs, targets, weights)  # noqa: E731
        return scaled(x, table, bias), jax.value_and_grad(scaled, (0, 1, 2))(x, table, bias)

    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5),
        results(softmax.summed_cross_entropy),
        results(plain),
    )


def test_the_loss_never_holds_all_logits():
    tokens, words = 65_536, 50_000
    shapes = [
        jax.ShapeDtypeStruct(shape, kind)
        for shape, kind in (((tokens, 8), "f"), ((words, 8), "f"), ((tokens,), "i"), ((tokens,), "f"))
    ]
    step = jax.jit(jax.grad(lambda x, table, *rest: softmax.summed_cross_entropy(x, table, None, *rest), (0, 1)))
    assert step.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 0.1 * tokens * words * 4


def test_rows_are_plain_text_and_nothing_sees_ahead(run, small):
    model = plm_jax.load(run)
    text = batch_at(experiment(small, "gpt"), 1)["text"]
    assert not np.isin(text["ids"][text["segments"] > 0], model.tokenizer.vocabulary.special).any()
    assert (text["segments"] > 0).all()
    ids = np.arange(20, 40)[None]
    logits = jax.jit(
        lambda ids: model.objective().apply(
            {"params": model.params}, ids, ids * 0 + np.arange(20), np.arange(20)[None], method="next_logits"
        )
    )
    one, other = logits(ids), logits(np.where(ids >= 30, 99, ids))
    np.testing.assert_array_equal(one[:10], other[:10])
    assert (one[10] != other[10]).any()

    written = [*model.tokenizer.encode_texts(["The cow"])[0]]
    for _ in range(14):  # beyond the window, and without the cache
        if (
            chosen := int(logits(np.pad(written, (0, 20 - len(written)))[None])[len(written) - 1].argmax())
        ) == model.tokenizer.vocabulary.end:
            break
        written.append(chosen)
    assert model.generate("The cow", tokens=14) == model.tokenizer.decode_text(written)


def test_the_command_generates_and_evaluates(run):
    assert plm("generate", run, "The owl", "--tokens", 3).stdout == "The owl hoots in the\n"
    figures = json.loads(plm("evaluate", run).stdout)
    assert figures["perplexity"] == pytest.approx(math.exp(figures["loss"]))
    assert figures["perplexity"] < 4


def test_samples_repeat_with_their_seed_and_end_with_the_document(run, trained):
    model = plm_jax.load(run)
    texts = [model.generate("The", tokens=120, temperature=1, seed=seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert all(text.endswith(".") and text.count("Page") <= 1 for text in texts)
    with pytest.raises(UserError, match="has 0 tokens"):
        model.generate("")
    with pytest.raises(UserError, match="does not continue"):
        plm_jax.load(trained).generate("The")


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
    ],
)
def test_ways_to_sample(rule, expected):
    dice = np.random.default_rng(0).random((20_000, 2), np.float32)
    drawn = jax.vmap(lambda own: next_token(jnp.log(jnp.array([0.1, 0.4, 0.2, 0.3])), Decoding(**rule), own))(dice)
    np.testing.assert_allclose(
        np.bincount(drawn, minlength=4) / len(dice), np.array(expected) / sum(expected), atol=0.015
    )


def test_the_other_order_of_packed_pairs():
    ids = np.array([[1, 10, 11, 2, 20, 3, 0, 1, 2, 21, 22, 3, 0]])
    segments, types = np.array([[1] * 6 + [0] + [2] * 5 + [0]]), np.array([[0, 0, 0, 0, 1, 1, 0, 0, 0, 1, 1, 1, 0]])
    assert other_order(ids, segments, types, np.array([[0, 7, 0]])).tolist() == [
        [1, 20, 2, 10, 11, 3, 0, 1, 21, 22, 2, 3, 0]
    ]


def test_a_task_has_the_papers_markers_its_second_loss_and_symmetry(run, tmp_path):
    pairs = [
        {"text": f"The {a}", "text_pair": f"The {b} hums", "score": n}
        for n, (a, b) in enumerate([("cat", "dog"), ("owl", "bee")] * 20)
    ]
    settings = {"init": run, "data.train": write_jsonl(tmp_path / "pairs.jsonl", pairs), "steps": 5, "log.every": 1}
    task = experiment(settings, "regress")
    text = task.corpus.tokenizer.decode(batch_at(task, 1)["examples"]["ids"].ravel().tolist())
    assert "<|start|> The cat<|delimiter|> The dog hums<|extract|>" in text
    tuned = plm_jax.train("regress", **settings, out=tmp_path / "run")
    assert all(row["loss"] == pytest.approx(row["regress"] + 0.5 * row["lm"]) for row in logged(tuned))
    one, other, third = (
        each["value"]
        for each in plm_jax.load(tuned).predict(
            [("A cat", "The frog croaks"), ("The frog croaks", "A cat"), ("A cat", "A")]
        )
    )
    assert one == pytest.approx(other, abs=1e-4) != third
    with pytest.raises(UserError, match="no class for a task on a decoder"):
        plm_jax.load(tuned).export(tmp_path / "exported")
    assert plm_jax.load(tuned).tokenizer.vocabulary.end == plm_jax.load(run).tokenizer.vocabulary.end


def test_a_decoders_vectors_are_those_of_the_bare_text(run):
    model = plm_jax.load(run)
    ids = model.tokenizer.encode_texts(["The owl hoots"])[0][None]
    expected = jax.jit(
        lambda: model.objective().apply({"params": model.params}, method=lambda m: m.backbone(ids, ids * 0 + 1))
    )()[0]
    np.testing.assert_allclose(model.embed(["The owl hoots"], pooling="words")[0], expected, atol=1e-4)
    np.testing.assert_allclose(model.embed(["The owl hoots", ""])[0], expected.mean(axis=0), atol=1e-4)


def test_objectives_refuse_the_wrong_network(run, trained, text, tmp_path):
    for preset, model, message in (
        ("continue", run, "needs an encoder"),
        ("gpt", trained, "needs a decoder"),
        ("elmo", run, "needs a biLM"),
    ):
        with pytest.raises(UserError, match=message):
            plm_jax.train(preset, init=model, data={"train": text}, out=tmp_path / "run")


def test_a_frozen_decoder_has_nothing_to_train(small, tmp_path):
    with pytest.raises(UserError, match="nothing would be trained"):
        plm_jax.train("gpt", **small, optimizer={"frozen": True}, out=tmp_path / "run")


def test_cosine_decay():
    settings = OptimizerSettings(lr=1, warmup=0, decay_shape="cosine")
    assert [learning_rate(settings, step, 4) for step in (1, 2, 3)] == pytest.approx(
        [1, (1 + math.cos(math.pi / 4)) / 2, 0.5]
    )
