"""What earlier versions stored must open. The folders under stored/ are named by format, and are never made anew."""

import shutil
from pathlib import Path

import pytest

import plm_jax
from plm_jax.selftrain.bank import Bank

from support import logged

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=sorted(path.name for path in STORED.iterdir()))
def stored(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / "stored")


def test_a_run_gives_its_logged_loss_and_trains_on_from_its_store(stored):
    run = stored / "run"
    figures = plm_jax.load(run, hardware={"precision": "float32"}).evaluate()
    assert figures["loss"] == pytest.approx(logged(run)[-1]["eval/loss"], rel=1e-5)
    plm_jax.train(run / "config.yaml", data={"train": stored / "store"}, steps=6, out=run)
    assert [row["step"] for row in logged(run)] == [1, 4, 6]


def test_a_bank_knows_its_encoder_and_finds_its_sentences(stored):
    (folder,) = plm_jax.prepare("sentaugment", data={"bank": stored / "bank"}, bank={"encoder": stored / "run"})
    texts = ["The owl hoots.", "猫在叫。"]
    hits = Bank(folder).search(plm_jax.load(stored / "run").embed(texts, normalize=True), 1)
    assert [Bank(folder).sentences(numbers)[0] for numbers in hits] == texts
