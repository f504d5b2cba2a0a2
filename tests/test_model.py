import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from plm_jax import hardware
from plm_jax.errors import UserError
from plm_jax.hashing import fold, root
from plm_jax.models import attention
from plm_jax.models.architecture import Architecture
from plm_jax.models.layers import dropout
from plm_jax.models.transformer import Compute, Encoder
from plm_jax.optim import learning_rate, optimizer, orthogonalize
from plm_jax.settings import Config, HardwareSettings, ModelSettings, OptimizerSettings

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


def test_attention_matches_jaxs_own_with_a_window():
    query, key, value = jax.random.normal(jax.random.key(0), (3, 3, 16, 2, 8))
    same = (SEGMENTS[:, :, None] == SEGMENTS[:, None])[:, None]
    expected = jax.nn.dot_product_attention(query, key, value, mask=same, local_window_size=(2, 2))
    found = attention.attend(query, key, value, attention.visibility(SEGMENTS, 2), "xla")
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_fused_attention_lowers_for_cuda(monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda *_: True)
    model = Encoder(Architecture.of(ModelSettings(style="modern", size="tiny"), 50, 128), Compute("bfloat16", "cudnn"))
    ids = np.ones((2, 128), np.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), ids, ids)
    grad = jax.jit(jax.grad(lambda variables: model.apply(variables, ids, ids).astype(np.float32).sum()))
    program = grad.trace(shapes).lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaScaleBiasSoftmax" in program
    assert "__cudnn$fmhaScaleBiasSoftmaxBackward" in program


def test_a_kernel_is_used_only_if_it_agrees_with_the_reference(monkeypatch):
    arch = Architecture.of(ModelSettings(size="tiny", dropout=0), 50, 16)
    settings = HardwareSettings(precision="bfloat16")
    monkeypatch.setattr(hardware, "_is_ampere_or_later", lambda device: True)

    def chosen(arch=arch, settings=settings):
        return hardware.choose_compute(Config(hardware=settings, seq_len=16), arch, train=True).attention

    assert chosen() == "xla"  # here cuDNN itself refuses
    reference = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *heads, mask, implementation: reference(*heads))
    assert chosen() == "xla"  # it ignored the documents
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *heads, mask, implementation: reference(*heads, mask=mask)
    )
    assert chosen() == "cudnn"
    with pytest.raises(UserError, match="attention_dropout=0"):
        chosen(
            dataclasses.replace(arch, attention_dropout=0.1), HardwareSettings(precision="bfloat16", attention="cudnn")
        )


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


def test_warm_up_plateau_and_decay():
    settings = OptimizerSettings(lr=1, warmup=0.2, decay=0.3)
    assert [learning_rate(settings, step, 10) for step in range(1, 11)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert learning_rate(OptimizerSettings(lr=1), 1, 1) == 1
