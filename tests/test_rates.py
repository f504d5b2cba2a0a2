"""The rates that a run is given, and that it keeps."""

import json

import jax
import jax.numpy as jnp
import optax
import pytest

import plm_jax
from plm_jax import UserError
from plm_jax.config import load_config
from plm_jax.folder import RunFolder
from plm_jax.optim import optimizer
from plm_jax.rates import with_fitted_rates
from plm_jax.settings import OptimizerSettings

from support import experiment, logged


def rates(run):
    return RunFolder(run).record().config.optimizer


def fitted(steps, width, preset="fast", **overrides):
    request = load_config(preset, overrides)
    own = with_fitted_rates(request.config, request.typed, steps, width).optimizer
    return own.lr, own.muon_scale, own.muon_decay


@pytest.mark.parametrize(
    ("rows", "steps", "width", "expected"),
    [
        (4, 10, 128, (3e-3, 6, 0.21)),
        (16, 4000, 128, (3e-3, 6, 0.088)),
        (36, 10_000, 256, (3e-3, 9, 0.037)),
        (4096, 10_000, 1024, (1.5e-3, 24, 0.028)),
    ],
)
def test_the_rates_follow_the_documented_rule(rows, steps, width, expected):
    assert fitted(steps, width, batch_size=rows) == expected


def test_given_rates_and_a_papers_rates_stay():
    assert fitted(10_000, 1024, optimizer={"lr": 0.00123, "muon_decay": 0}) == (0.00123, 8.5, 0)
    assert fitted(10_000, 1024, optimizer={"fit_rates": False}) == (3e-3, 12, 0)
    assert fitted(10_000, 1024, "roberta") == (6e-4, 12, 0)


def test_muons_decay_is_at_its_rate_and_spares_the_rest():
    params = {"backbone": {"kernel": jnp.ones((2, 2)), "embedding": jnp.ones(2)}, "head": {"kernel": jnp.ones(2)}}
    rule = optimizer(OptimizerSettings(name="muon", muon_scale=8, muon_decay=0.25, weight_decay=0.5), "float32", 1)
    direction, _ = rule.update(optax.tree.zeros_like(params), rule.init(params), params)
    assert jax.tree.map(lambda leaf: float(leaf.mean()), direction) == {
        "backbone": {"kernel": 8 * 0.25 + 0.5, "embedding": 0.5},
        "head": {"kernel": 0.5},
    }


def test_a_run_keeps_its_rates_when_extended_and_a_branch_fits_its_decay(small, tmp_path, monkeypatch):
    run = plm_jax.train("fast", **small, out=tmp_path / "run")
    chosen = rates(run)
    assert (chosen.muon_scale, chosen.muon_decay) == (6, 0.21)
    monkeypatch.setattr("plm_jax.rates._FEWEST_STEPS", 1)
    branch = plm_jax.train("fast", **small | {"steps": 9}, branch=run, out=tmp_path / "branch")
    plm_jax.train("fast", **small | {"steps": 9}, out=run)
    assert rates(run) == load_config(run / "config.yaml", {}).config.optimizer == chosen
    assert rates(branch) == chosen.model_copy(update={"muon_decay": 1.8})  # 33.3 / 6 / sqrt(9)


def test_a_forgotten_rate_is_refused(small, trained):
    with pytest.raises(UserError, match=r"optimizer.lr: 0.002 there, 0.003 now"):
        plm_jax.train("fast", **small | {"steps": 400, "model.dropout": 0}, out=trained)


def test_trained_weights_get_no_fitted_decay(text, trained):
    own = experiment({"init": str(trained), "data.train": str(text)}).config
    assert with_fitted_rates(own, (), 1000, 32).optimizer.muon_decay == 0


def test_an_objective_that_needs_a_gentler_muon_keeps_it(small):
    own = experiment(small | {"objective.name": "structbert"}).config
    assert with_fitted_rates(own, (), 1000, 32).optimizer.muon_scale == 3


def test_a_run_whose_record_has_no_fitted_rates_goes_on_with_its_own(small, tmp_path):
    run = plm_jax.train("fast", **small, optimizer={"fit_rates": False}, out=tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    del record["config"]["optimizer"]["muon_decay"], record["config"]["optimizer"]["fit_rates"]
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=r"muon_decay: 0.* there, 0.1 now"):
        plm_jax.train("fast", **small | {"steps": 8}, optimizer={"muon_decay": 0.1}, out=run)
    plm_jax.train("fast", **small | {"steps": 8}, out=run)
    assert (logged(run)[-1]["step"], rates(run).muon_scale, rates(run).muon_decay) == (8, 12, 0)


def test_a_run_goes_on_when_its_objective_gets_another_muon_rate(small, tmp_path, monkeypatch):
    settings = small | {"objective.name": "electra", "out": tmp_path / "run"}
    with monkeypatch.context() as patch:
        patch.setattr("plm_jax.objectives.electra.Electra.muon_scale", 1)
        plm_jax.train("fast", **settings)
    run = plm_jax.train("fast", **settings | {"steps": 8})
    assert (logged(run)[-1]["step"], rates(run).muon_scale) == (8, 1)
