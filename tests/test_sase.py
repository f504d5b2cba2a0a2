"""The sentence encoder's loss, its files, and its export."""

import itertools
import json

import numpy as np
import pytest

import plm_jax
from plm_jax import UserError
from plm_jax.tasks.sase import SaseSettings, triplet_losses

from support import experiment, make_paraphrases, write_jsonl


def test_the_loss_equals_a_hand_calculation():
    """Pair 2 repeats a text of pair 0, so neither is the other's rival. Pair 3 is an empty slot."""
    degrees = np.array([[0, 60], [90, 180], [0, 10], [1, 61]])
    vectors = np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], axis=-1)
    texts, present = np.array([[1, 2], [3, 4], [1, 5], [6, 7]]), np.array([True, True, True, False])
    cos30, cos80, cos120 = np.cos(np.radians([30, 80, 120]))
    expected = [(0 + (0.4 - 0.5 + cos30)) / 2, ((0.4 + cos30) + max(0, 0.4 + cos120)) / 2, 0]
    assert cos80 + 0.4 < np.cos(np.radians(10))
    hardest = triplet_losses(vectors, texts, present, SaseSettings(negatives="hardest"))
    np.testing.assert_allclose(hardest[:3], expected, atol=1e-6)
    # The text at 60 degrees passes over the rival at 90, for that at 180. The one at 90 has only nearer rivals, or
    # as near, and takes the farthest.
    expected = [0, (0.4 + 0) / 2, 0]
    np.testing.assert_allclose(triplet_losses(vectors, texts, present, SaseSettings())[:3], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("labels", "changes", "kept"),
    [
        ([0, 1, 1, 0], {}, 2),
        ([0.5, 4.0, 5.0, 3.9, 4.5], {}, 3),
        (["neutral", "Entailment", "contradiction", "entailment"], {}, 2),
        ([0, 1, 2, 0, 0], {"objective.positive": "0"}, 3),
        ([0, 1, 2, 0, 0], {}, "objective.positive"),
        ([1, 0, 0], {}, "under two"),
    ],
)
def test_only_paraphrases_are_learned_from(trained, tmp_path, labels, changes, kept):
    records = [pair | {"label": label} for pair, label in zip(make_paraphrases(9), labels, strict=False)]
    settings = {"init": trained, "data.train": write_jsonl(tmp_path / "a.jsonl", records), "data.held_out": 0} | changes
    if isinstance(kept, str):
        with pytest.raises(UserError, match=kept):
            experiment(settings, "sase")
    else:
        assert experiment(settings, "sase").streams[0]["examples"].mix.epoch == kept


def test_a_file_that_is_labelled_otherwise_than_in_training_is_scored(trained):
    model = plm_jax.load(trained, objective={"name": "sase"})
    model.config.objective["positive"] = "entailment"

    def figures(*labels):
        return model.evaluate([pair | {"label": labels[n % 2]} for n, pair in enumerate(make_paraphrases(12))])

    assert figures("neutral", "entailment") == figures(0, 1) == figures("no", "yes")
    with pytest.raises(UserError, match="no paraphrase"):
        figures("neutral", "contradiction")


def test_training_raises_the_correlation_and_the_export_embeds_alike(trained, labelled, tmp_path):
    pairs = make_paraphrases(60, seed=1)
    shifted = [pair | {"text_pair": other["text_pair"]} for pair, other in itertools.pairwise(pairs)]
    graded = [
        each | {"score": 5 * (each["text"].split()[1] == each["text_pair"].split()[-1])} for each in pairs + shifted
    ]
    graded = write_jsonl(tmp_path / "graded.jsonl", graded)
    before = plm_jax.load(trained, objective={"name": "sase"}).evaluate(graded)["spearman"]
    settings = {"data.train": labelled["sase"], "objective.pooling": "cls", "steps": 150, "batch_size": 8}
    model = plm_jax.load(plm_jax.train("sase", init=trained, **settings, out=tmp_path / "run"))
    assert model.evaluate(graded)["spearman"] > before + 0.1

    first, second = (model.embed([pair[side] for pair in pairs]) for side in ("text", "text_pair"))
    np.testing.assert_allclose(
        [each["value"] for each in model.predict(pairs)], (first * second).sum(axis=1), atol=1e-5
    )
    model.export(tmp_path / "exported")
    assert json.loads((tmp_path / "exported/1_Pooling/config.json").read_text())["pooling_mode_cls_token"]
    np.testing.assert_allclose(plm_jax.load(tmp_path / "exported").embed([p["text"] for p in pairs]), first, atol=1e-5)
