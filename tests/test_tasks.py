"""Fine-tuning and using the result. test_contract.py holds what tasks share with every objective."""

import collections
import csv
import json
import shutil
import statistics

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plm_jax
from plm_jax import UserError, inference
from plm_jax.checkpoint import saved_steps
from plm_jax.data.records import Record
from plm_jax.data.segment import word_ranges
from plm_jax.data.tokenizer import load_tokenizer
from plm_jax.objective import resolve
from plm_jax.optim import optimizer
from plm_jax.saved import open_saved
from plm_jax.settings import OptimizerSettings
from plm_jax.tasks.classify import Classify

from support import (
    TASKS,
    arguments,
    assert_identical,
    batch_at,
    experiment,
    interrupt_at,
    logged,
    make_records,
    plm,
    write_jsonl,
)

MAIN_METRIC = {"classify": "accuracy", "regress": "pearson", "tag": "f1", "span": "exact_match", "choice": "accuracy"}


@pytest.fixture(scope="module")
def settings(trained, labelled):
    return lambda task: {"init": trained, "data.train": labelled[task], "hardware.precision": "float32", "log.every": 1}


@pytest.fixture(scope="module")
def tuned(settings, tmp_path_factory):
    """A run of each task with the default length and rate, made when first asked for."""
    folder = tmp_path_factory.mktemp("tuned")
    return lambda task: (
        folder / task if (folder / task).exists() else plm_jax.train(task, **settings(task), out=folder / task)
    )


def bare(name, trained, **settings):
    kind, parsed = resolve({"name": name, **settings})
    saved = open_saved(trained)
    return kind(parsed, saved.arch, saved.tokenizer.vocabulary, None)


def about(predictions):
    return jax.tree.map(lambda leaf: pytest.approx(leaf, 1e-4, 1e-3) if isinstance(leaf, float) else leaf, predictions)


@pytest.mark.parametrize("task", TASKS)
def test_a_task_is_learned_used_and_exported(task, tuned, tmp_path, monkeypatch):
    model, records = plm_jax.load(tuned(task)), make_records(task, 53, seed=1)
    path = write_jsonl(tmp_path / "test.jsonl", records)
    figures, together = model.evaluate(path), model.predict(path)
    assert figures[MAIN_METRIC[task]] > 0.95
    assert model.evaluate(records) == figures
    best = next(row for row in logged(tuned(task)) if row["step"] == open_saved(tuned(task)).step)
    assert {f"eval/{name}": value for name, value in model.evaluate().items()}.items() <= best.items()

    model.export(tmp_path / "export")
    assert plm_jax.load(tmp_path / "export").predict(path) == about(together)
    assert plm_jax.load(tuned(task), hardware={"micro_batch": 3}).evaluate(path) == pytest.approx(figures, 1e-4, 1e-5)
    monkeypatch.setattr(inference, "_CHUNK", 1)
    assert model.predict(records[::-1])[::-1] == about(together)


def test_predictions_have_the_documented_form(tuned):
    text = "The owl hoots in the forest"
    (found,) = plm_jax.load(tuned("classify")).predict([{"id": 7, "sentence": text}])
    assert (found["id"], found["text"], found["label"]) == (7, text, "owl")
    assert max(found["scores"], key=found["scores"].get) == "owl"
    assert sum(found["scores"].values()) == pytest.approx(1, abs=1e-4)
    assert plm_jax.load(tuned("regress")).predict([text])[0]["value"] == pytest.approx(3000, abs=400)

    raw, split = plm_jax.load(tuned("tag")).predict([text.replace(" ", "  "), text.split()])
    assert raw["tags"] == split["tags"] == ["O", "B-animal", "O", "O", "O", "B-place"]
    assert raw["entities"][0] == {"type": "animal", "text": "owl", "start": 5, "end": 8}
    assert split["entities"][1] == {"type": "place", "text": "forest", "start": 5, "end": 6}

    found, none, empty = plm_jax.load(tuned("span")).predict(
        [("The owl", c) for c in (text, "The owl in the forest", "")]
    )
    assert (found["answer"], found["start"], found["end"], none["answer"], empty["answer"]) == ("hoots", 8, 13, "", "")

    two, three = ({"text": "forest", "choices": ["Page", "The owl hoots", "Page"][:count]} for count in (2, 3))
    found = plm_jax.load(tuned("choice")).predict([two, three])
    assert [(each["label"], each["choice"], len(each["scores"])) for each in found] == [
        ("1", "The owl hoots", n) for n in (2, 3)
    ]


def test_two_commands_from_a_spreadsheet_to_a_spreadsheet(trained, tmp_path):
    records = sorted(make_records("classify", 120), key=lambda record: record["label"])
    rows = "".join(f"{record['text']};{record['label'].replace('cat', '=cat')}\r\n" for record in records)
    (tmp_path / "train.csv").write_text("\ufeffAnimals\r\n\r\nText;Label\r\n" + rows, "utf-8", newline="")
    result = plm(
        "train", "classify", f"init={trained}", "data.train=train.csv", "seq_len=9", "out=run", cwd=tmp_path, devices=2
    )
    assert result.returncode == 0, result.stderr
    assert "truncated to seq_len=9" in result.stderr
    assert " 0 truncated" not in result.stderr

    texts = ["The cat purrs in the garden", '=HYPERLINK("x")', "007", "-5", "@a", "The dog barks in the 北京"]
    (tmp_path / "new.txt").write_text("\n".join(texts), "utf-8")
    found = list(map(json.loads, plm("predict", "run", "new.txt", cwd=tmp_path, devices=3).stdout.splitlines()))
    assert [each["text"] for each in found] == texts
    assert (found[0]["label"], found[-1]["label"]) == ("=cat", "dog")

    assert plm("predict", "run", "new.txt", "--out", "found.csv", cwd=tmp_path).returncode == 0
    written = (tmp_path / "found.csv").read_bytes()
    rows = list(csv.DictReader(written.decode().splitlines()))
    assert [row["\ufefftext"] for row in rows] == [texts[0], f"'{texts[1]}", "'007", "-5", "'@a", texts[-1]]
    assert (rows[0]["label"], float(rows[0]["score =cat"])) == (
        "'=cat",
        pytest.approx(found[0]["scores"]["=cat"], abs=1e-5),
    )
    assert plm("predict", "run", "new.txt", "--out", "train.csv", cwd=tmp_path).returncode == 2
    assert rows[0]["label"] not in (tmp_path / "train.csv").read_text("utf-8")


def test_embed_gives_each_texts_own_mean(trained, tmp_path):
    texts = [record["text"] for record in make_records("classify", 150)]
    (tmp_path / "a.txt").write_text("\n".join(texts))
    assert plm("embed", trained, tmp_path / "a.txt", "--out", tmp_path / "a.npy").returncode == 0
    vectors, model = np.load(tmp_path / "a.npy"), plm_jax.load(trained)
    ids = np.array([[2, *model.tokenizer.encode([" " + texts[-1]])[0], 3]])
    alone = jax.jit(lambda p: model.objective().apply({"params": p}, method=lambda m: m.backbone(ids, ids * 0 + 1)))
    tokens = alone(model.params)[0]
    assert vectors.shape == (150, 32)
    np.testing.assert_allclose(vectors[-1], tokens.mean(axis=0), atol=1e-5)
    first = model.embed(texts, pooling="cls", normalize=True)[-1]
    np.testing.assert_allclose(first, tokens[0] / np.linalg.norm(tokens[0]), atol=1e-5)


def test_prediction_streams_but_a_bad_file_is_refused_before_any_result(tuned, tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "_CHUNK", 4)
    model, texts = plm_jax.load(tuned("classify")), iter(["The cat purrs"] * 100)
    next(model.predict_each(texts))
    assert len(list(texts)) == 96
    with pytest.raises(UserError, match="line 1501: this record has no 'text'"):
        model.predict_each(write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}] * 1500 + [{"title": "b"}]))
    with pytest.raises(UserError, match="a pair of texts, and the model takes one"):
        model.predict([("a", "b")])
    with pytest.raises(UserError, match="give texts as a list"):
        model.predict("The cat purrs")


def test_a_model_is_not_used_for_what_it_has_not_learned(trained, tuned):
    with pytest.raises(UserError, match="has learned no task"):
        plm_jax.load(trained).predict(["a"])
    with pytest.raises(UserError, match="has not learned regress"):
        plm_jax.load(tuned("classify"), objective={"name": "regress"})


def test_labels_are_matched_by_name(tuned, settings, tmp_path, capsys):
    records, model = make_records("classify", 30, seed=2), plm_jax.load(tuned("classify"))
    expected = model.evaluate(records)
    assert model.evaluate([record | {"label": record["label"].upper()} for record in records]) == expected
    with pytest.raises(UserError, match=r"record 31: the label 'yak' is not among the model's, which are 'bee', 'cat'"):
        model.evaluate([*records, {"text": "a", "label": "yak"}])
    names = model.config.objective["labels"]
    assert plm_jax.load(tuned("classify"), objective={"labels": names[::-1]}).evaluate(records) == expected
    numbered = [record | {"label": names.index(record["label"])} for record in records]
    assert plm_jax.load(tuned("classify"), objective={"labels": list(range(6))}).evaluate(numbered) == expected

    # A starting model with the labels in another order keeps its head, and one with other labels does not.
    changes = {"init": tuned("classify"), "steps": 1, "objective.labels": names[::-1]}
    backwards = plm_jax.train("classify", **settings("classify") | changes, out=tmp_path / "a")
    again = plm_jax.train("classify", **settings("classify") | {"init": backwards, "steps": 1}, out=tmp_path / "b")
    assert plm_jax.load(again).evaluate(records)["accuracy"] == expected["accuracy"] == 1
    other = {"init": backwards, "data.train": write_jsonl(tmp_path / "a.jsonl", numbered), "steps": 1}
    capsys.readouterr()
    plm_jax.train("classify", **other, out=tmp_path / "c")
    assert "has no classifier, so that starts untrained" in capsys.readouterr().err


def test_a_regression_goes_on_from_an_export_in_the_same_units(tuned, settings, tmp_path):
    plm_jax.load(tuned("regress")).export(tmp_path / "export")
    run = plm_jax.train("regress", **settings("regress") | {"init": tmp_path / "export"}, steps=1, out=tmp_path / "run")
    assert logged(run)[0]["loss"] < 0.05


def test_words_that_training_never_saw_keep_their_vectors(tuned, trained):
    before, after = (
        open_saved(run).weights()["backbone/embeddings/words/embedding"] for run in (trained, tuned("tag"))
    )
    (seen,), (unseen, *_) = load_tokenizer(trained).encode([" owl", " Page"])
    assert (before[seen] != after[seen]).all()
    assert (before[unseen] == after[unseen]).all()


def test_several_labels_to_a_pair(trained, tmp_path):
    def record(each):
        words = each["text"].split()
        return {"text_a": words[1], "text_b": words[-1], "label": [words[1], *words[-1:] * (words[-1] < "h")]}

    path = write_jsonl(tmp_path / "a.jsonl", map(record, make_records("classify", 400)))
    model = plm_jax.load(
        plm_jax.train("classify", init=trained, data={"train": path}, optimizer={"lr": 5e-3}, out=tmp_path / "run")
    )
    assert [each["label"] for each in model.predict([("owl", "forest"), ("cow", "market")])] == [
        ["forest", "owl"],
        ["cow"],
    ]
    assert model.evaluate(path)["f1"] > 0.95
    with pytest.raises(UserError, match="the second text"):
        model.predict(["owl"])


def test_the_best_checkpoint_survives_pruning_and_a_stop_and_is_used(settings, tmp_path, monkeypatch):
    ranks = collections.defaultdict(iter([1, 5, 2, 3, 4]).__next__)
    monkeypatch.setattr(Classify, "rank", lambda _, figures: ranks[figures["loss"]])
    overrides = settings("classify") | {"steps": 10, "eval.every": 2, "checkpoint.every": 1}
    whole = plm_jax.train("classify", **overrides, out=tmp_path / "whole")
    interrupt_at(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt):
        plm_jax.train("classify", **overrides, out=tmp_path / "run")
    assert_identical(run := plm_jax.train("classify", **overrides, out=tmp_path / "run"), whole)
    assert saved_steps(run / "checkpoints") == [4, 10]
    assert plm_jax.load(run).evaluate()["loss"] == logged(run)[3]["eval/loss"] != logged(run)[-1]["eval/loss"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer.lr": 0.1}, "optimizer.lr: 0.001 there, 0.1 now"),
        ({"data.held_out": 0.3}, "data.train: .* examples"),
        ({"objective.metric": "mcc"}, "objective.metric: accuracy there, mcc now"),
    ],
)
def test_another_experiment_is_refused(change, message, tuned, settings):
    assert plm_jax.train("classify", **settings("classify"), out=tuned("classify")) == tuned("classify")
    with pytest.raises(UserError, match=message):
        plm_jax.train("classify", **settings("classify") | change, out=tuned("classify"))


def test_a_folder_with_the_test_set_in_it_is_refused(settings, labelled, tmp_path):
    for name in "train", "dev":
        shutil.copy(labelled["classify"], tmp_path / f"{name}.jsonl")
    with pytest.raises(UserError, match=r"takes in dev\.jsonl too"):
        plm_jax.train("classify", **settings("classify") | {"data.train": tmp_path / "*.jsonl"}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_seeds(settings, tmp_path):
    result = plm("train", "classify", *arguments(settings("classify") | {"seeds": 3, "steps": 8, "out": tmp_path}))
    summary = json.loads((tmp_path / "seeds.json").read_text())
    finals = [logged(tmp_path / f"seed-{seed}")[-1] for seed in range(3)]
    losses = [row["eval/loss"] for row in finals]
    assert len(set(losses)) == 3
    assert f"{statistics.mean(losses):.4f} ± {statistics.stdev(losses):.4f}" in result.stderr
    assert summary["mean"]["loss"] == pytest.approx(np.mean(losses))
    assert plm_jax.load(tmp_path).evaluate()["accuracy"] == max(row["eval/accuracy"] for row in finals)


def test_a_probe_is_logged_and_changes_nothing(small, labelled, tmp_path):
    overrides = small | {"eval.every": 3}
    plain = plm_jax.train("fast", **overrides, out=tmp_path / "plain")
    probed = plm_jax.train(
        "fast", **overrides, probe={"train": labelled["classify"], "steps": 60}, out=tmp_path / "probed"
    )
    assert [(row["step"], row["eval/probe/accuracy"] > 0.5) for row in logged(probed) if "eval/loss" in row] == [
        (3, True),
        (6, True),
    ]
    assert [{k: v for k, v in row.items() if "probe" not in k} for row in logged(probed)] == logged(plain)
    with pytest.raises(UserError, match=r"absent\.csv"):
        plm_jax.train("fast", data={"train": "unread"}, probe={"train": "absent.csv"}, out=tmp_path / "none")


def test_batches_from_a_sorted_file_mix_the_classes_and_waste_little(settings, tmp_path):
    records = [
        each | {"text": each["text"] + " in the" * (n % 20)} for n, each in enumerate(make_records("classify", 2048))
    ]
    records.sort(key=lambda record: record["label"])
    overrides = {"data.train": write_jsonl(tmp_path / "a.jsonl", records), "data.held_out": 0}
    setup = experiment(settings("classify") | overrides, "classify")
    batches = [batch_at(setup, step)["examples"] for step in range(1, 65)]
    labels = [batch["targets"][batch["present"]].ravel().tolist() for batch in batches]
    assert all(len(own) == 32 and len(set(own)) > 3 for own in labels)
    in_file = np.unique([record["label"] for record in records], return_counts=True)[1]
    assert np.bincount(np.ravel(labels)) == pytest.approx(in_file, abs=1)  # a stratum may end an example late
    rows = np.concatenate([batch["segments"][batch["present"].any(axis=-1)] for batch in batches])
    assert (rows > 0).mean() > 0.85  # a row for each would be little over half full


@given(st.lists(st.text(" aT\u00e9\u0301\ufb01北😀\n", max_size=20), min_size=3, max_size=3))
def test_a_gold_span_comes_back_from_its_tokens_in_any_window(trained, parts):
    before, answer, after = parts[0] * 3, f"x{parts[1]}y", parts[2] * 3
    span, tokenizer = bare("span", trained, overlap=99, longest_answer=999), load_tokenizer(trained)
    record = Record(None, "The", before + answer + after, label=[{"text": answer, "answer_start": -1}])
    (windows,) = span.encode([record], tokenizer, 2 * len(tokenizer.encode([answer])[0]) + 8)
    outputs = [np.zeros((len(window), 2)) for window in windows]
    for window, logits in zip(windows, outputs, strict=True):
        logits[window.facts["targets"], [0, 1]] = 9
    (found,) = span.predict([record], [windows], [outputs])
    assert (found["answer"], found["start"]) == (answer, len(before))


def test_an_answer_that_is_not_in_its_context_is_counted(settings, tmp_path, capsys):
    records = [
        *make_records("span", 9),
        {"question": "a", "context": "b", "answers": [{"text": "c", "answer_start": 0}]},
    ]
    experiment(
        settings("span") | {"data.train": write_jsonl(tmp_path / "a.jsonl", records), "data.held_out": 0}, "span"
    )
    assert "1 not learned from" in capsys.readouterr().err


def test_every_word_of_a_long_text_gets_a_tag(tuned):
    words = ["The", "owl", "hoots", "", "x" * 99, "in", "the", "forest"] * 20
    (found,) = plm_jax.load(tuned("tag"), seq_len=16).predict([words])
    assert len(found["tags"]) == len(words)
    assert found["tags"][7::8] == ["B-place"] * 20


def test_raw_text_is_split_as_taggers_expect():
    text = "😀 Ann's 3.5 dogs,\n住在北京!"
    assert [text[a:b] for a, b in word_ranges(text)] == ["😀", "Ann", "'s", "3.5", "dogs", ",", *"住在北京", "!"]


def test_metrics_against_hand_calculations(trained):
    def score(name, key, pairs, **settings):
        records = [Record(None, "", label=gold) for gold, _ in pairs]
        return bare(name, trained, **settings).score(records, [{key: found} for _, found in pairs])

    answers = [("yes", "yes")] * 3 + [("yes", "no")] + [("no", "yes")] * 2 + [("no", "no")] * 2
    expected = {"accuracy": 5 / 8, "f1": 6 / 9, "macro_f1": (6 / 9 + 4 / 7) / 2, "mcc": 4 / 240**0.5}
    for labels in ["no", "yes"], ["yes", "no"]:
        assert score("classify", "label", answers, labels=labels) == pytest.approx(expected)
    sets = [(["a", "b"], ["a"]), ([], []), (["b"], ["b", "a"])]
    expected = {"accuracy": 1 / 3, "f1": 2 / 3, "macro_f1": 2 / 3}
    assert score("classify", "label", sets, labels=["a", "b", "c"], multi_label=True) == pytest.approx(expected)
    expected = {"pearson": 5 / 28**0.5, "spearman": 1, "rmse": 3**0.5}
    assert score("regress", "value", [(1, 1), (2, 2), (3, 6)]) == pytest.approx(expected)
    tags = [(["B-x", "M-x", "E-x", "O", "S-y"], ["B-x", "E-x", "O", "O", "S-y"])]
    expected = {"accuracy": 0.6, "f1": 0.5, "precision": 0.5, "recall": 0.5}
    assert score("tag", "tags", tags, labels=["O", "B-x", "M-x", "E-x", "S-y"]) == pytest.approx(expected)
    spans = [([{"text": "The Cat!"}], "cat"), ([{"text": "x"}, {"text": "北京大学"}], "北京。"), ([], ""), ([], "dog")]
    expected = {"exact_match": 0.5, "f1": (1 + 2 / 3 + 1) / 4, "answerable_f1": 5 / 6, "unanswerable_f1": 0.5}
    assert score("span", "answer", spans) == pytest.approx(expected)


def test_layer_decay_halves_the_rate_with_each_layer_down():
    one = {"bias": np.ones(1)}
    params = {"backbone": {"embeddings": one, "transformer": {"layer_0": one, "layer_1": one}}, "classifier": one}
    tx = optimizer(OptimizerSettings(layer_decay=0.5), "float32", 2)
    moves = tx.update(params, tx.init(params), params)[0]
    assert np.ravel(jax.tree.leaves(moves)) == pytest.approx([0.125, 0.25, 0.5, 1], rel=1e-4)
