"""`time=` in place of `steps=`. Clocks are replaced, so no test depends on this machine's speed."""

import datetime
import itertools
import types

import pytest

import plm_jax
from plm_jax import UserError, budget
from plm_jax.config import load_config
from plm_jax.folder import RunFolder

from support import assert_identical, interrupt_at


@pytest.fixture
def timed(small, monkeypatch):
    """The trial's clock moves by a second whenever it is read."""
    monkeypatch.setattr(budget, "time", types.SimpleNamespace(monotonic=itertools.count().__next__))
    return {key: value for key, value in small.items() if key != "steps"} | {"time": "40s"}


@pytest.mark.parametrize("typed", ["90m", "1h30m", "1.5 hours", "1 H 30 min", "5400s", datetime.timedelta(minutes=90)])
def test_a_time_is_read_as_people_write_it_and_unsets_the_presets_steps(typed):
    config = load_config("fast", {"time": typed}).config
    assert (config.time, config.steps) == (5400, None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"time": 20}, "with its unit"),
        ({"time": "1:30"}, "with its unit"),
        ({"time": "2 months"}, "with its unit"),
        ({"time": "1h", "steps": 5}, "steps or time, not both"),
        ({"time": "1h", "objective.name": "classify"}, "follows from its data"),
    ],
)
def test_an_unclear_time_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        plm_jax.plan("fast", **overrides)


def test_more_time_gets_a_larger_model_and_batch_and_the_plan_fills_it():
    plans = [plm_jax.plan("fast", time=time, accelerator="h100") for time in ("10s", "1h", "1d")]
    assert [plan.seconds for plan in plans] == pytest.approx([10, 3600, 86_400], rel=0.02)
    for less, more in itertools.pairwise(plans):
        assert less.parameters < more.parameters
        assert less.phases[0].rows < more.phases[0].rows


def test_what_was_typed_and_a_papers_shape_stay():
    for preset, given in ("fast", {"model.size": "small", "batch_size": 48}), ("roberta-large", {}):
        plain, fitted = (plm_jax.plan(preset, **given, **time, accelerator="h100") for time in ({}, {"time": "1h"}))
        assert (fitted.parameters, fitted.phases[0].rows) == (plain.parameters, plain.phases[0].rows)


def test_a_small_corpus_gets_a_small_model(text):
    data = {"data.train": text, "tokenizer.vocab_size": 400}
    tiny = plm_jax.plan("fast", **data, model={"size": "tiny"})
    assert plm_jax.plan("fast", **data, time="1h", accelerator="h100").parameters == tiny.parameters


def test_the_steps_are_chosen_once_and_the_run_is_that_of_so_many_steps(timed, small, tmp_path, monkeypatch):
    interrupt_at(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt):
        plm_jax.train("fast", **timed, out=(run := tmp_path / "run"))
    # The trial read the clock seven times after the first, and is counted twice. A step takes one second.
    assert RunFolder(run).record().steps == 40 - 2 * 7 - 1
    monkeypatch.setattr(budget, "time", None)
    plm_jax.train("fast", **timed, out=run)
    assert_identical(run, plm_jax.train("fast", **small | {"steps": 25}, out=tmp_path / "counted"))

    plm_jax.train(run / "config.yaml")
    with pytest.raises(UserError, match="a longer time"):
        plm_jax.train("fast", **timed | {"time": "30s"}, out=run)
    assert RunFolder(plm_jax.train("fast", **timed | {"time": "80s"}, out=run)).last_step() == 50


def test_more_time_extends_only_a_branchs_own_steps(timed, trained, tmp_path):
    for time, steps in ("40s", 425), ("80s", 450):
        run = plm_jax.train("fast", **timed | {"time": time, "model.dropout": 0}, branch=trained, out=tmp_path / "run")
        assert RunFolder(run).last_step() == steps


def test_the_first_seed_sets_the_steps_of_all(timed, tmp_path, monkeypatch):
    trials = iter([(1, 1), (2, 1)])
    monkeypatch.setattr(budget, "_trial", lambda _: next(trials))
    out = plm_jax.train("fast", **timed, seeds=2, out=tmp_path / "run")
    assert RunFolder(out / "seed-0").last_step() == RunFolder(out / "seed-1").last_step() == 37


def test_too_short_a_time_is_refused_and_leaves_nothing(timed, tmp_path):
    with pytest.raises(UserError, match="Give more time"):
        plm_jax.train("fast", **timed | {"time": "15s"}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
