import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from plm_jax.hashing import fold, root
from plm_jax.models.architecture import Architecture
from plm_jax.models.layers import dropout
from plm_jax.models.transformer import Compute, Encoder
from plm_jax.optim import learning_rate, optimizer, orthogonalize
from plm_jax.settings import ModelSettings, OptimizerSettings

IDS = np.random.default_rng(0).integers(0, 50, (3, 16))
SEGMENTS = np.array([[1] * 16, [1] * 5 + [2] * 8 + [0] * 3, [0] * 16])
SEEDS = fold(root(0), np.arange(48)).reshape(3, 16)


def encoder(style, **settings):
    model = Encoder(
        Architecture.of(ModelSettings(style=style, layers=2, width=32, heads=2, **settings), 50, 16), Compute()
    )
    return model, jax.jit(model.init)(jax.random.key(0), IDS, SEGMENTS)


@pytest.mark.parametrize("style", ["classic", "modern"])
def test_picked_positions_equal_those_of_the_full_output(style):
    model, variables = encoder(style)
    picked = np.array([[3, 0], [9, 2], [1, 5]])
    full = model.apply(variables, IDS, SEGMENTS, seeds=SEEDS)
    part = model.apply(variables, IDS, SEGMENTS, seeds=SEEDS, picked=picked)
    np.testing.assert_allclose(part, np.take_along_axis(full, picked[..., None], axis=1), atol=1e-5)


@pytest.mark.parametrize("style", ["classic", "modern"])
def test_bfloat16_stays_close_and_finite_on_an_all_padding_row(style):
    model, variables = encoder(style)
    half = model.clone(compute=Compute("bfloat16"))
    found = half.apply(variables, IDS, SEGMENTS)
    assert found.dtype == jnp.bfloat16
    np.testing.assert_allclose(found.astype(np.float32), model.apply(variables, IDS, SEGMENTS), atol=0.08)
    grads = jax.grad(lambda variables: half.apply(variables, IDS, SEGMENTS)[..., 0].astype(np.float32).sum())(variables)
    assert all(grad.dtype == np.float32 and np.isfinite(grad).all() for grad in jax.tree.leaves(grads))


@pytest.mark.parametrize(("hidden", "weights", "differs"), [(0, 0, False), (0.1, 0, True), (0, 0.1, True)])
def test_each_dropout_rate_is_wired_in(hidden, weights, differs):
    model, variables = encoder("classic", dropout=hidden, attention_dropout=weights)
    same = np.array_equal(model.apply(variables, IDS, SEGMENTS, seeds=SEEDS), model.apply(variables, IDS, SEGMENTS))
    assert same != differs


def test_dropout_keeps_the_mean_and_its_bits_are_independent():
    seeds, ones = fold(root(0), np.arange(4096)), jnp.ones((4096, 256))
    out, other = np.asarray(dropout(ones, 0.1, seeds, "a")), np.asarray(dropout(ones, 0.1, seeds, "b"))
    assert (out == 0).mean() == pytest.approx(0.1, abs=0.002)
    assert out.mean() == pytest.approx(1, abs=0.002)
    for neighbour in np.roll(out, 1, axis=0), np.roll(out, 1, axis=1), other:
        assert abs(np.corrcoef(out.ravel(), neighbour.ravel())[0, 1]) < 0.005


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("style", ["classic", "modern"])
def test_weight_decay_shrinks_matrices_and_spares_biases_and_norms(name, style):
    params = jax.tree.map(jnp.ones_like, {"backbone": encoder(style)[1]["params"]})
    tx = optimizer(OptimizerSettings(name=name, weight_decay=0.5), "float32", 2)
    direction, _ = jax.jit(tx.update)(optax.tree.zeros_like(params), tx.init(params), params)
    for leaf in jax.tree.leaves(direction):
        assert (leaf == (0.5 if leaf.ndim == 2 else 0)).all()


@pytest.mark.parametrize("shape", [(24, 64), (64, 24)])
def test_muon_matches_optaxs(shape):
    update = jax.random.normal(jax.random.key(0), shape)
    reference = optax.contrib.scale_by_muon(beta=0)
    expected = reference.update(update, reference.init(update))[0] * max(1, shape[1] / shape[0]) ** 0.5
    np.testing.assert_allclose(orthogonalize(update, "float32"), expected, atol=1e-4)


def test_lamb_matches_optaxs_on_matrices_and_adam_on_the_rest():
    rng = np.random.default_rng(0)
    params = {"dense": {"kernel": rng.standard_normal((5, 7), "f4"), "bias": rng.standard_normal(7, "f4")}}
    settings = {"b1": 0.9, "b2": 0.98, "eps": 1e-6}
    rules = {"kernel": optax.lamb(1, **settings, weight_decay=0.01), "bias": optax.adam(1, **settings)}
    reference = optax.partition(rules, {"dense": {name: name for name in rules}})
    ours = optimizer(OptimizerSettings(name="lamb"), "float32", 1)
    states = ours.init(params), reference.init(params)
    for _ in range(3):
        grads = jax.tree.map(lambda array: rng.normal(size=array.shape), params)
        (found, own), (expected, theirs) = (
            ours.update(grads, states[0], params),
            reference.update(grads, states[1], params),
        )
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, -b, rtol=1e-5), found, expected)
        states = own, theirs


def test_warm_up_plateau_and_decay():
    settings = OptimizerSettings(lr=1, warmup=0.2, decay=0.3)
    assert [learning_rate(settings, step, 10) for step in range(1, 11)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert learning_rate(OptimizerSettings(lr=1), 1, 1) == 1
