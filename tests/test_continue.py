"""Continued pre-training: before and after, replay, new words and ancestry."""

import numpy as np
import pytest

import plm_jax
from plm_jax import UserError
from plm_jax.config import load_config
from plm_jax.folder import RunFolder

from support import assert_identical, batch_at, experiment, interrupt_at, logged, make_documents


@pytest.fixture(scope="module")
def adapting(trained, text, tmp_path_factory):
    """A domain in which the animals make other sounds, and there are axolotls."""
    path = tmp_path_factory.mktemp("domain") / "domain.txt"
    swapped = {"purrs": "barks", "hoots": "moos", "hums": "croaks", "cow": "axolotl", "garden": "library"}
    content = "\n\n".join(make_documents(300, seed=1))
    for old, new in swapped.items():
        content = content.replace(old, new)
    path.write_text(content)
    data = {"data.train": path, "data.general": text, "data.held_out": 0.1, "hardware.precision": "float32"}
    return data | {"init": trained, "seq_len": 32, "batch_size": 12, "steps": 150, "optimizer.lr": 3e-3}


def test_the_domains_loss_falls_and_replay_limits_forgetting(adapting, trained, tmp_path, capsys):
    plain = logged(plm_jax.train("continue", **adapting, out=tmp_path / "plain"))
    before, after = plain[0]["eval/general/loss"], plain[-1]["eval/general/loss"]
    assert f"Loss on general text: {before:.3f} before, {after:.3f} after" in capsys.readouterr().err
    assert before == pytest.approx(logged(trained)[-1]["eval/loss"])  # the same documents under the same masks
    assert plain[-1]["eval/loss"] < plain[0]["eval/loss"] - 0.5
    assert plm_jax.load(tmp_path / "plain", hardware={"precision": "float32"}).evaluate()["general/loss"] == after

    replayed = logged(plm_jax.train("continue", **adapting, data={"replay": 0.5}, out=tmp_path / "replayed"))
    assert replayed[0] == plain[0]
    assert replayed[-1]["eval/general/loss"] - before < 0.5 * (after - before)


def test_replay_takes_its_share_and_an_epoch_is_a_pass_over_the_domain(adapting):
    plain, mixed = (experiment(adapting | {"data.replay": share}, "continue") for share in (0, 0.25))
    assert mixed.epochs_per_step == pytest.approx(0.75 * plain.epochs_per_step)
    rows = [row for step in range(1, 30) for row in batch_at(mixed, step)["text"]["ids"][0]]
    texts = [mixed.corpus.tokenizer.decode(row.tolist()) for row in rows]
    general, domain = (sum(f"Page {seed}-" in text for text in texts) for seed in (0, 1))
    assert general / (general + domain) == pytest.approx(0.25, abs=0.06)


def test_new_words_start_from_their_pieces_and_the_run_resumes(adapting, trained, tmp_path, monkeypatch):
    (tmp_path / "words.txt").write_text("\ufeffaxolotl\r\n\r\ncat\r\nmarke\r\n蝾螈\r\naxolotl\r\n", "utf-8")
    overrides = adapting | {"tokenizer.add_words": tmp_path / "words.txt", "steps": 4, "optimizer.lr": 1e-12}
    old, new = plm_jax.load(trained), plm_jax.load(plm_jax.train("continue", **overrides, out=tmp_path / "run"))
    size = old.tokenizer.vocabulary.size
    assert new.tokenizer.vocabulary.size == size + 2
    assert new.tokenizer.encode([" axolotl蝾螈"])[0].tolist() == [size, size + 1]
    before, after = (model.params["backbone"]["embeddings"]["words"]["embedding"] for model in (old, new))
    np.testing.assert_allclose(after[:size], before, atol=1e-7)
    np.testing.assert_allclose(after[size], before[old.tokenizer.encode([" axolotl"])[0]].mean(axis=0), atol=1e-6)

    interrupt_at(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        plm_jax.train("continue", **overrides, out=tmp_path / "broken")
    assert_identical(plm_jax.train("continue", **overrides, out=tmp_path / "broken"), tmp_path / "run")


def test_stages_chain_and_record_their_ancestry(adapting, trained, tmp_path):
    domain = plm_jax.train("continue", **adapting | {"steps": 3}, out=tmp_path / "domain")
    task = plm_jax.train("continue-task", **adapting | {"steps": 2, "init": domain}, out=tmp_path / "task")
    assert logged(task)[0]["eval/loss"] == logged(domain)[-1]["eval/loss"]
    parent = RunFolder(task).record().parent
    assert [(s["run"], s["step"]) for s in (parent, parent["parent"])] == [(str(domain), 3), (str(trained), 400)]


def test_the_preset_has_the_papers_rate_and_lowers_it_for_a_smaller_batch():
    def rate(**overrides):
        return load_config("continue", {"init": "model", **overrides}).config.optimizer.lr

    assert [rate(), rate(batch_size=32), rate(batch_size=32, optimizer={"lr": 1e-3})] == [5e-4, 5e-4 / 8, 1e-3]
    with pytest.raises(UserError, match="needs a value for init"):
        load_config("continue", {})
    with pytest.raises(UserError, match=r"data\.replay needs data\.general"):
        rate(data={"replay": 0.1})
