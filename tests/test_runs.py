"""Starting, refusing, extending, branching and using runs."""

import functools
import json
import math
import shutil

import jax
import numpy as np
import optax
import pytest
from tensorboardX.proto.event_pb2 import Event

import plm_jax
from plm_jax import TrainingError, UserError
from plm_jax.checkpoint import saved_steps
from plm_jax.config import load_config
from plm_jax.data.tfds import _serialized
from plm_jax.folder import RunFolder
from plm_jax.optim import optimizer

from support import (
    assert_identical,
    experiment,
    interrupt_at,
    logged,
    losses,
    make_documents,
    saved_state,
    started,
    terms_of,
)


@pytest.fixture
def train(small, tmp_path):
    return lambda out="run", preset="fast", **changes: plm_jax.train(preset, **small | changes, out=tmp_path / out)


@pytest.fixture(scope="module")
def plain(small, tmp_path_factory):
    return plm_jax.train("fast", **small, out=tmp_path_factory.mktemp("plain") / "run")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_run_folder_holds_its_config_metrics_and_events(trained):
    rows = logged(trained)
    assert [row["step"] for row in rows] == [1, *range(10, 401, 10)]
    assert set(rows[-1]) == {"step", "loss", "mlm", "grad_norm", "lr", "eval/loss", "eval/mlm", "eval/accuracy"}
    (events,) = (trained / "tensorboard").iterdir()
    records = map(Event.FromString, _serialized(events, "tfrecord"))
    points = {event.step: v.simple_value for event in records for v in event.summary.value if v.tag == "loss"}
    assert points == pytest.approx({row["step"]: row["loss"] for row in rows})
    assert saved_steps(trained / "checkpoints") == [300, 400]
    before = snapshot(trained)
    assert plm_jax.train(trained / "config.yaml") == trained
    assert snapshot(trained) == before


def test_evaluation_is_repeatable_after_a_move_and_at_any_batch_size(trained, tmp_path):
    moved = shutil.copytree(trained, tmp_path / "另 一个 'name'")
    result = plm_jax.load(moved, hardware={"precision": "float32"}).evaluate()
    assert result["loss"] == logged(trained)[-1]["eval/loss"]
    assert result["loss"] < RunFolder(trained).record().unigram_loss - 1.5
    assert plm_jax.load(moved, hardware={"precision": "float32", "micro_batch": 5}).evaluate() == pytest.approx(result)
    assert plm_jax.load(moved, hardware={"precision": "bfloat16"}).evaluate()["loss"] == pytest.approx(
        result["loss"], abs=0.02
    )
    assert plm_jax.load(moved / "checkpoints/300").evaluate()["loss"] != pytest.approx(result["loss"], abs=1e-3)


def test_an_untrained_model_scores_the_log_of_its_vocabulary_whatever_its_recipe(train):
    run = train(**{"optimizer.lr": 1e-12})
    other = train("other", **{"optimizer.lr": 1e-12, "objective.mask_rate": 0.5, "objective.rows": "doc-sentences"})
    size = plm_jax.load(run).tokenizer.vocabulary.size
    assert logged(run)[-1]["eval/loss"] == pytest.approx(math.log(size), abs=0.1)
    assert logged(other)[-1]["eval/loss"] == pytest.approx(logged(run)[-1]["eval/loss"], abs=1e-6)


def test_fill_mask_uses_the_context(trained):
    model = plm_jax.load(trained)
    first, second = model.fill_mask("The dog [MASK] in the garden. The owl hoots in <mask> forest.", top=3)
    assert (first[0]["token"], second[0]["token"], len(first)) == ("barks", "the", 3)
    assert 1 > first[0]["score"] > first[1]["score"] > 0
    with pytest.raises(UserError, match=r"no \[MASK\]"):
        model.fill_mask("The dog barks.")
    with pytest.raises(UserError, match="the model takes 512"):
        model.fill_mask("[MASK]" + " dog" * 600)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"optimizer.lr": 0.02},
        {"optimizer.warmup": 0.5},
        {"optimizer.decay": 1},
        {"optimizer.name": "adamw"},
        {"hardware.precision": "bfloat16"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_setting_changes_the_result(train, plain, change):
    assert losses(train(**change)) != losses(plain)


@functools.cache
def first_terms(*settings):
    setup = experiment(dict(settings))
    return terms_of(setup.objective, *started(setup))


@pytest.mark.parametrize(
    "change",
    [
        {"objective.whole_word": True},
        {"objective.mask_share": 0.5},
        {"objective.random_share": 0},
        {"model.window": 2},
        {"model.rope_theta": 10},
        {"model.norm_eps": 0.1},
        {"tokenizer.lowercase": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_setting_changes_the_loss(small, change):
    assert first_terms(*(small | change).items()) != first_terms(*small.items())


@pytest.mark.parametrize("key", ["muon_scale", "beta1", "beta2", "eps", "clip", "weight_decay"])
def test_a_setting_changes_the_update(key):
    def second_update(**changes):
        rule = optimizer(load_config("fast", {"optimizer": changes}).config.optimizer, "float32", 1)
        params = {"backbone": {"kernel": np.eye(2, dtype="f4"), "bias": np.ones(2, "f4")}}
        _, state = rule.update(optax.tree.scale(0.1, params), rule.init(params), params)
        return str(rule.update(optax.tree.scale(-0.4, params), state, params)[0])

    assert second_update(**{key: 0.5}) != second_update()


def test_micro_batches_change_neither_rates_nor_losses(train, plain):
    split = logged(train(**{"hardware.micro_batch": 5}))
    for row, expected in zip(split, logged(plain), strict=True):
        assert row == pytest.approx(expected, rel=1e-4)


def test_the_logged_rate_is_the_applied_one(train):
    """Adam's first update moves each parameter by the rate, and biases start at 0."""
    run = train(steps=4, **{"optimizer.warmup": 1, "checkpoint.keep_every": 1, "optimizer.lr": 0.02})
    bias = plm_jax.load(run / "checkpoints/1").params["token_head"]["bias"]
    assert np.abs(bias).max() == pytest.approx(logged(run)[0]["lr"], rel=1e-3)
    assert logged(run)[0]["lr"] == 0.005


def test_another_experiment_is_refused_with_the_difference_and_nothing_changes(train, tmp_path):
    before = snapshot(run := train())
    (tmp_path / "other.txt").write_text("\n\n".join(make_documents(50, seed=1)))
    for change, message in [
        ({"optimizer.lr": 0.5}, r"optimizer\.lr: .* there, 0\.5 now"),
        ({"tokenizer.vocab_size": 350}, "400 there, 350 now"),
        ({"steps": 3}, "steps: 6 there, 3 now"),
        ({"data.train": tmp_path / "other.txt"}, r"data\.sources: .* documents"),
    ]:
        with pytest.raises(UserError, match=message):
            train(**change)
    assert snapshot(run) == before


def test_a_moved_corpus_still_resumes(train, plain, small, tmp_path, monkeypatch):
    interrupt_at(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        train()
    assert_identical(train(**{"data.train": shutil.copy(small["data.train"], tmp_path)}), plain)


def test_foreign_and_busy_folders_are_left_alone(train, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.yaml").write_text("precious")
    with pytest.raises(UserError, match="not a run folder"):
        train("mine")
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["precious"]
    with RunFolder(tmp_path / "run").claimed(), pytest.raises(UserError, match="Another job"):
        train()


def test_extending_keeps_the_finished_model(train, plain):
    train()
    run = train(steps=12, **{"checkpoint.every": 1})
    assert logged(run)[:6] == logged(plain)
    assert [row["step"] for row in logged(run)] == list(range(1, 13))
    assert saved_steps(run / "checkpoints") == [6, 11, 12]


def test_a_forgotten_setting_neither_extends_a_run_nor_prunes_it(train, small, tmp_path):
    run = train(**{"checkpoint.keep_every": 1})
    with pytest.raises(UserError, match="steps: 6 there, 10000 now"):
        plm_jax.train("fast", **{key: value for key, value in small.items() if key != "steps"}, out=run)
    assert saved_steps(train(steps=8) / "checkpoints") == [1, 2, 3, 4, 5, 6, 8]


def test_a_later_stage_does_not_replay_the_first_ones_batches(train):
    still = {"optimizer.lr": 1e-12}
    first = train(**still)
    assert losses(train("second", init=first, **still))[0] != pytest.approx(losses(first)[0], abs=1e-5)


def test_a_branch_goes_on_from_a_kept_checkpoint(train):
    trunk = train(**{"checkpoint.keep_every": 2, "checkpoint.keep": 1})
    assert saved_steps(trunk / "checkpoints") == [2, 4, 6]
    same = train("same", branch=trunk / "checkpoints/2")
    assert logged(same) == logged(trunk)[2:]
    slower = train("slower", branch=trunk / "checkpoints/2", **{"optimizer.lr": 1e-5})
    assert losses(slower)[0] == losses(trunk)[2]
    assert losses(slower)[1] != losses(trunk)[3]
    assert RunFolder(slower).record().parent["step"] == 2
    with pytest.raises(UserError, match="more steps than 6"):
        train("late", branch=trunk)
    with pytest.raises(UserError, match="muon there, adamw now"):
        train("adam", "roberta", branch=trunk)


def test_init_takes_weights_only_and_its_restart_resumes(trained, text, tmp_path, monkeypatch):
    def warm(out, **changes):
        settings = {"data.train": text, "seq_len": 32, "batch_size": 12, "steps": 4, "log.every": 1} | changes
        return plm_jax.train("roberta", **settings, init=trained, out=tmp_path / out)

    run = warm("run")
    assert [row["step"] for row in logged(run)] == [0, 1, 2, 3, 4]
    assert logged(run)[1]["lr"] == 6e-4
    assert losses(run)[0] < losses(trained)[0] - 2
    interrupt_at(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        warm("broken")
    assert_identical(warm("broken"), run)
    with pytest.raises(UserError, match=r"model\.layers: 2 there, 3 now"):
        warm("deeper", **{"model.layers": 3})


def test_own_tokenizer(train, plain, tmp_path):
    path = shutil.copy(plain / "tokenizer.model", tmp_path / "mine.model")
    assert_identical(train(**{"tokenizer.path": path}), plain)
    with pytest.raises(UserError, match=r"tokenizer\.lowercase"):
        train("lower", **{"tokenizer.path": path, "tokenizer.lowercase": True})
    shutil.copy(train("smaller", **{"tokenizer.vocab_size": 320}) / "tokenizer.model", path)
    with pytest.raises(UserError, match="another tokenizer"):
        train(**{"tokenizer.path": path})


def test_a_length_beyond_the_position_table_is_refused(train):
    with pytest.raises(UserError, match="seq_len is 32, but the model has 16 positions"):
        train(preset="roberta", **{"model.max_positions": 16})


def test_a_non_finite_step_stops_the_run_and_is_not_saved(train, tmp_path):
    with pytest.raises(TrainingError, match=r"At step (\d) .* not finite") as error:
        train(**{"optimizer.lr": 1e18, "checkpoint.every": 1})
    assert RunFolder(tmp_path / "run").last_step() == int(str(error.value).split()[2]) - 1
    assert all(np.isfinite(leaf).all() for leaf in saved_state(tmp_path / "run"))
    assert all(map(math.isfinite, losses(tmp_path / "run")))


def test_a_failed_background_save_fails_the_run(train, monkeypatch):
    from orbax.checkpoint._src.path.atomicity import AtomicRenameTemporaryPath

    async def full_disk(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(AtomicRenameTemporaryPath, "finalize", full_disk)
    with pytest.raises(TrainingError, match="No space left"):
        train()


def test_a_folder_may_have_any_name_and_may_move(small, tmp_path):
    run = plm_jax.train("fast", **small | {"steps": 2}, out=tmp_path / '我的 "it\'s" [1]*' / "lr[2]")
    moved = run.rename(run.with_name("{a,b} [x]?"))
    assert RunFolder(plm_jax.train("fast", **small | {"steps": 3}, out=moved)).last_step() == 3
    figures = plm_jax.load(moved, hardware={"precision": "float32"}).evaluate()
    assert figures["loss"] == pytest.approx(logged(moved)[-1]["eval/loss"], rel=1e-5)


def test_damaged_checkpoints_and_newer_formats_are_explained(plain, tmp_path):
    run = shutil.copytree(plain, tmp_path / "run")
    for path in (run / "checkpoints").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(UserError, match="cannot be loaded"):
        plm_jax.load(run).evaluate()
    (run / "run.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(UserError, match="Upgrade"):
        plm_jax.load(run)


def test_a_checkpoint_that_does_not_fit_is_an_error_that_names_the_weight(plain, train, tmp_path):
    run = shutil.copytree(plain, tmp_path / "edited")
    record = json.loads((run / "run.json").read_text())
    for change, message in ({"layers": 3}, "layer_2"), ({"mlp_width": 16}, "mlp"):
        (run / "run.json").write_text(json.dumps(record | {"arch": record["arch"] | change}))
        with pytest.raises(UserError, match=message):
            train(init=run)


def test_the_state_is_float32_under_bfloat16(train):
    run = train(**{"hardware.precision": "bfloat16"})
    assert {leaf.dtype.name for leaf in jax.tree.leaves(saved_state(run))} == {"float32", "int32"}
