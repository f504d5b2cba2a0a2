"""Self-training, from soft labels and quotas to the verdict."""

import json
import shutil

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import Ridge

import plm_jax
from plm_jax import UserError, run
from plm_jax.data.records import Record
from plm_jax.selftrain import blending, verdict
from plm_jax.selftrain.labelled import Labelled
from plm_jax.selftrain.selection import quotas_for, select

from support import SOUNDS, arguments, experiment, make_records, plm, write_jsonl


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def job(trained, tmp_path_factory):
    """The labelled file has columns of its own. The bank holds the evaluation sentences too, written otherwise."""
    folder = tmp_path_factory.mktemp("self-training")
    records = list({record["text"]: record for record in make_records("classify", 3000)}.values())
    parts = {"train": records[:200], "eval": records[200:260], "test": records[260:320]}
    for name, own in parts.items():
        (folder / f"{name}.csv").write_text("note;text;who\n" + "".join(f";{r['text']};{r['label']}\n" for r in own))
    lines = [f"{record['text'].upper()}!" for record in records[200:320]] + [each["text"] for each in records[320:900]]
    (folder / "bank.txt").write_text("\n".join(lines))
    settings = {f"data.{name}": folder / f"{name}.csv" for name in parts} | {"data.label": "who"}
    settings |= {"data.text": ["note", "text"]}
    settings |= {"init": trained, "bank.encoder": trained, "data.bank": folder / "bank.txt", "data.per_class": 3}
    return settings | {"select.count": 60, "select.candidates": 200, "steps": 60, "optimizer.lr": 3e-3, "batch_size": 8}


def test_the_command_trains_selects_judges_serves_and_skips_what_is_finished(job, tmp_path, monkeypatch):
    settings, out = (
        job | {"seeds": 1, "student.epochs": 10, "select.sift": 2, "out": tmp_path / "out"},
        tmp_path / "out",
    )
    done = plm("self-train", "sentaugment", *arguments(settings))
    assert done.returncode == 0, done.stderr
    result = json.loads((out / "self-training.json").read_text())
    assert f"The student's test accuracy is {100 * result['scores']['student']['test'][0]:.1f}" in done.stdout
    assert result["scores"]["student"]["test"][0] > 0.8

    assert sorted(row["label"] for row in rows(out / "seed-0/labelled.jsonl")) == sorted([*SOUNDS] * 3)
    retrieved = (out / "seed-0/retrieved.txt").read_text().splitlines()
    assert len(set(retrieved)) == 200
    assert not any(text.isupper() for text in retrieved)
    pseudo = rows(out / "seed-0/pseudo-labels.jsonl")
    assert sorted(row["label"] for row in pseudo) == sorted([*SOUNDS] * 10)
    assert np.mean([row["label"] in row["text"] for row in pseudo]) > 0.9
    assert json.loads((out / "seed-0/student/run.json").read_text())["parent"]["run"] == str(job["init"])

    model = plm_jax.load(out.rename(out := tmp_path / "moved"))
    best = max(own["validation"][0] for own in result["scores"].values())
    assert model.evaluate(job["data.eval"])["accuracy"] == best
    assert model.predict(job["data.test"])[0]["text"].startswith("The")

    shutil.rmtree(out / "seed-0/student")
    assert (plm_jax.self_train("sentaugment", **settings | {"out": out}) / "seed-0/student/run.json").exists()

    monkeypatch.setattr(run, "_run", None)
    (out / "seed-0/figures.json").unlink()
    plm_jax.self_train("sentaugment", **settings | {"out": out})
    assert (out / "verdict.txt").read_text() == done.stdout
    for key, value, message in (
        ("select.count", 66, "select.count: 60 there, 66 now"),
        ("eval.every", 1000, "eval.every: None there"),
        ("seed", 1, "also holds seed-0"),
    ):
        with pytest.raises(UserError, match=message):
            plm_jax.self_train("sentaugment", **settings | {"out": out, key: value})
    experiment({"init": job["init"], "data.train": out / "seed-0/retrieved.txt", "seq_len": 32}, "continue")


def test_a_tagger_is_distilled_into_fewer_layers(job, labelled, tmp_path):
    settings = {
        key: value for key, value in job.items() if key in ("init", "bank.encoder", "data.bank", "optimizer.lr")
    }
    settings |= {"data.train": labelled["tag"], "student.layers": 1, "steps": 40, "student.epochs": 10, "seeds": 1}
    settings |= {"objective.name": "tag", "select.count": 100, "select.queries": "per-sentence", "out": tmp_path}
    settings |= {"select.keep": 1}  # the most confident tenth may lack some of the places
    out = plm_jax.self_train("sentaugment-paper", **settings)
    first = rows(out / "seed-0/pseudo-labels.jsonl")[0]
    assert [max(scores, key=scores.get) for scores in first["scores"]] == first["label"]
    assert "the same model trained on the labels alone" in (out / "verdict.txt").read_text()
    assert list(plm_jax.load(out).params["backbone"]["transformer"]) == ["final_norm", "layer_0"]
    assert plm_jax.load(out / "seed-0/student").evaluate()["f1"] > 0.9


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.bank": "nowhere"}, "nowhere: no files there"),
        ({"student.layers": 3}, "has 2 layers"),
        ({"objective.name": "regress"}, "classify and tag"),
        ({"data.text": "text", "data.text_pair": "note"}, "holds pairs"),
        ({"data.eval": None, "data.held_out": 0}, "Give data.eval"),
        ({"student.lyers": 1}, "nearest is 'student.layers'"),
    ],
)
def test_faults_are_refused_before_any_work(job, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        plm_jax.self_train("sentaugment", **job | changes, out=tmp_path / "out", data={"store": tmp_path / "banks"})
    assert not list(tmp_path.iterdir())


def test_no_part_of_an_evaluation_text_is_retrieved():
    test = [
        Record(None, "The cat purrs\u2028The dog barks"),
        Record(None, "Es kam am 3. Oktober an."),
        Record(None, "Owls The owl hoots. It is late.", parts=("Owls", "The owl hoots. It is late.")),
    ]
    labelled = Labelled({}, [], [], test, {})
    for entry in "the dog barks", "Es kam am 3.", "The owl hoots.", "It is late":
        assert labelled.barred([], "en", is_split=True)(entry)
    assert labelled.barred([], "en", is_split=False)("The bee hums. It is late.")
    assert not labelled.barred([], "en", is_split=False)("The bee hums. It is early.")


def test_train_points_to_self_train():
    with pytest.raises(UserError, match="plm self-train"):
        plm_jax.train("sentaugment")


def test_soft_labels_give_the_divergence_from_the_scores(trained, tmp_path):
    records = [{"text": "The cat", "label": "a", "scores": {"b": 0.25, "a": 0.75}}, {"text": "The dog", "label": "c"}]
    settings = {
        "init": trained,
        "data.train": write_jsonl(tmp_path / "a.jsonl", records),
        "objective.soft_labels": True,
    }
    setup = experiment(settings, "classify")
    pieces = [own[0].facts for own in setup.objective.pieces(setup.corpus.train, setup.corpus.tokenizer, 32)]
    fields = {name: np.array([[own[name] for own in pieces]]) for name in pieces[0]} | {
        "present": np.ones((1, 2), bool)
    }
    (term,) = setup.objective.terms(np.log([[[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]]]), fields).values()
    assert term.total == pytest.approx(0.75 * np.log(1.5) - np.log(0.8), rel=1e-5)

    write_jsonl(tmp_path / "a.jsonl", [records[1], records[0] | {"scores": {"a": 3.5}}])
    with pytest.raises(UserError, match=r"line 2: .* does not give labels their probabilities"):
        experiment(settings, "classify")


def test_quotas_keep_the_ratio_whichever_class_is_easy_and_a_shortfall_is_stated():
    assert quotas_for({"a": 5, "b": 3, "c": 1}, 20) == {"a": 11, "b": 7, "c": 2}
    selection = select(list("aaabbc"), np.array([0.97, 0.99, 0.98, 0.5, 0.6, 0.4]), {"a": 2, "b": 1, "c": 3})
    assert selection.chosen == [1, 2, 4, 5]
    assert "c has 1 of 3" in selection.describe()
    with pytest.raises(UserError, match="gave none a class"):
        select(["a"], np.ones(1), {"a": 0, "b": 1})


@pytest.mark.parametrize(
    ("validation", "test", "finding", "best"),
    [
        ([0.7, 0.9, 0.8], [0.75, 0.74, 0.76], "Self-training helped.", "seed-1/student"),
        ([0.8, 0.6, 0.6], [0.75, 0.74, 0.76], "Self-training helped.", "seed-0/teacher"),
        ([0.8, 0.8, 0.9], [0.65, 0.66, 0.64], "Self-training did harm.", "seed-2/student"),
        ([0.8, 0.8, 0.9], [0.65, 0.80, 0.71], "Self-training made no clear difference.", "seed-2/student"),
        ([0.8, 0.8, 0.9], [0.702, 0.702, 0.702], "Self-training made no clear difference.", "seed-2/student"),
        ([0.9], [0.9], "One seed cannot tell", "seed-0/student"),
    ],
)
def test_the_verdict_follows_the_test_and_the_choice_follows_validation(validation, test, finding, best):
    def model(name, *scores):
        parts = {part: {"f1": score} for part, score in zip(("validation", "test"), scores, strict=True)}
        return {name: {"parameters": 1} | parts, "pseudo_labels": {"found": {}, "quotas": {}}}

    pairs = enumerate(zip(validation, test, strict=True))
    seeds = {f"seed-{seed}": model("teacher", 0.7, 0.7) | model("student", *own) for seed, own in pairs}
    summary = verdict.summarize(seeds, "f1")
    assert summary["best"] == best
    assert verdict.in_words(summary, seeds, {"validation": 200, "test": 500}).startswith(finding)


def test_the_blend_follows_the_better_voice_and_takes_out_a_leaning():
    dice = np.random.RandomState(0)
    gold = dice.randint(3, size=1200)
    good, poor = (signal * np.eye(3)[gold] + dice.randn(1200, 3) for signal in (3, 0.3))
    for teacher, linear in (good + np.array([6, 0, 0]), poor), (poor, good):
        assert np.mean(teacher.argmax(axis=1) == gold) < 0.5
        scores, _ = blending.blend(softmax(teacher, axis=1), linear, gold[:200])
        assert np.mean(scores.argmax(axis=1) == gold[200:]) > 0.93

    expected = Ridge(alpha=10 / 3 * 50).fit(good[:50], np.eye(3)[gold[:50]])
    found = blending.linear_scores(good[:50], gold[:50], 3, poor)
    np.testing.assert_allclose(found + expected.intercept_, expected.predict(poor), atol=1e-6)
