"""KEPLER's losses against hand calculations, its ranks against brute force, and its files."""

import json

import numpy as np
import pytest

import plm_jax
from plm_jax.data.batches import Batches, Split
from plm_jax.data.graph import Graph
from plm_jax.errors import UserError
from plm_jax.settings import Data, TokenizerSettings

from support import arguments, batch_at, experiment, on_module, plm, started, terms_of, write_graph


@pytest.fixture
def graph(small, tmp_path):
    return small | write_graph(tmp_path) | {"model.dropout": 0, "seq_len": 16, "tokenizer.path": None}


def rows_of(path):
    return [tuple(line.split("\t")) for line in path.read_text("utf-8").splitlines()]


def alone(objective, params, texts):
    """Each text's vector, from a row of its own."""
    ids = np.array([text + [0] * (16 - len(text)) for text in texts])
    vectors = on_module(objective, params, lambda module, ids: module.backbone(ids, (ids > 0).astype(int)), ids)
    pooled = [
        x[0] if objective.settings.pooling == "cls" else x[: len(t)].mean(0)
        for x, t in zip(vectors, texts, strict=True)
    ]
    return np.array(pooled, np.float64)


def examples_of(fields):
    """Each one's texts and facts."""
    for row, slot in np.argwhere(fields["present"]):
        own, parts = fields["segments"][row] == slot + 1, fields["parts"][row].ravel()
        texts = [fields["ids"][row, own & (parts == part)].tolist() for part in range(parts[own].max() + 1)]
        yield texts, {name: fields[name][row, slot] for name in ("relations", "true", "false")}


def log_sigmoid(x):
    return -np.log1p(np.exp(-x))


@pytest.mark.parametrize(
    ("variant", "norm", "pooling"), [("table", "l2", "cls"), ("described", "l1", "mean"), ("conditioned", "l2", "mean")]
)
def test_each_variant_equals_a_hand_calculation(graph, variant, norm, pooling):
    own = {"objective.variant": variant, "objective.norm": norm, "objective.pooling": pooling, "objective.margin": 3}
    setup = experiment(graph | own, "kepler")
    params, batch = started(setup)
    examples, tokenizer = list(examples_of(batch["triples"])), setup.corpus.tokenizer
    vectors = iter(alone(setup.objective, params, [text for texts, _ in examples for text in texts]))
    described, true = dict(rows_of(graph["data.entities"])), set(rows_of(graph["data.train"]))
    names = {text: name for name, text in described.items()}

    def score(head, relation, tail):
        return 3 - np.linalg.norm(head + relation - tail, int(norm[1]))

    positive, negative = [], []
    for texts, facts in examples:
        head, tail, other_head, other_tail, *added, _ = (next(vectors) for _ in texts)
        words = [tokenizer.decode_text(text[1:-1]) for text in texts]
        name = ["lives_in", "sounds_like"][facts["relations"][0]]
        assert (names[words[0]], name, names[words[1]]) in true
        if variant == "described":
            assert words[4] == name.replace("_", " ")
        elif variant == "conditioned":
            assert [text[: text.index(3)] for text in texts[4:6]] == [
                own[:-1][: t.index(3)] for own, t in zip(texts, texts[4:6], strict=False)
            ]
            assert name.replace("_", " ").startswith(words[4].partition("[SEP] ")[2] or "?")
        relation = added[0] if variant == "described" else params["relation_table"]["embedding"][facts["relations"][0]]
        asking_head, asking_tail = added if variant == "conditioned" else (head, tail)
        positive.append(-log_sigmoid((score(asking_head, relation, tail) + score(head, relation, asking_tail)) / 2))
        scores = np.array([score(other_head, relation, asking_tail), score(asking_head, relation, other_tail)])
        negative.append(-log_sigmoid(-scores).mean())
    found = terms_of(setup.objective, params, batch)
    assert len(examples) == 12
    assert (found["positive"], found["negative"]) == pytest.approx((np.mean(positive), np.mean(negative)), rel=1e-4)
    assert found["loss"] == pytest.approx((found["positive"] + found["negative"]) / 2 + found["mlm"])


def test_a_group_shares_its_entities_as_negatives_but_never_a_true_answer(graph):
    own = {"objective.group": 5, "objective.hardness": 2, "objective.text_share": 0, "data.held_out": 0}
    setup = experiment(graph | own, "kepler")
    params, batch = started(setup)
    names = {text: name for name, text in rows_of(graph["data.entities"])}
    true, losses = set(rows_of(graph["data.train"])), []
    examples = list(examples_of(batch["triples"]))
    vectors = alone(setup.objective, params, [text for texts, _ in examples for text in texts]).reshape(3, 12, -1)
    for (texts, facts), x in zip(examples, vectors, strict=True):
        ids, size = [names[setup.corpus.tokenizer.decode_text(text[1:-1])] for text in texts], facts["true"].sum()
        for triple, number in enumerate(facts["relations"][:size]):
            name, relation = ["lives_in", "sounds_like"][number], params["relation_table"]["embedding"][number]
            others = [at + side for at in range(size) if at != triple for side in (0, 5)]
            pairs = [(at, 5 + triple) for at in [*others, 10]] + [(triple, at) for at in [*others, 11]]
            scores = np.array(
                [4 - np.linalg.norm(x[h] + relation - x[t]) for h, t in pairs if (ids[h], name, ids[t]) not in true]
            )
            losses.append(-log_sigmoid(-scores) @ np.exp(2 * scores) / np.exp(2 * scores).sum())
    found = terms_of(setup.objective, params, batch)
    assert len(losses) == 12
    assert found["negative"] == pytest.approx(np.mean(losses), rel=1e-4)
    assert "mlm" not in found


def test_a_graph_in_which_everything_is_true_has_no_negatives(graph):
    graph["data.train"].write_text(
        "".join(f"{a}\tnear\t{b}\n" for a in ("garden", "market") for b in ("garden", "market"))
    )
    fields = batch_at(experiment(graph | {"data.held_out": 0}, "kepler"), 1)["triples"]
    assert fields["true"].sum() == 12
    assert not fields["false"].any()


def test_general_text_is_what_is_masked(graph, text):
    setup = experiment(graph | {"data.general": text, "objective.whole_word": True}, "kepler")
    fields = {name: array[0] for name, array in batch_at(setup, 1)["triples"].items()}
    assert all("." in setup.corpus.tokenizer.decode(texts[4]) for texts, _ in examples_of(fields))
    assert fields["word_starts"].shape == fields["ids"].shape


def vectors_of(model, described):
    """Of the entities and of the relations, by name."""
    texts = [[2, *ids[:14].tolist(), 3] for ids in model.tokenizer.encode_texts(list(described.values()))]
    relations = model.objective().settings.relations, np.asarray(model.params["relation_table"]["embedding"])
    return dict(zip(described, alone(model.objective(), model.params, texts), strict=True)), dict(
        zip(*relations, strict=True)
    )


def brute_force(model, candidates, asked, known):
    x, table = vectors_of(model, candidates)

    def distance(head, relation, tail):
        return np.linalg.norm(x[head] + table[relation] - x[tail])

    ranks = []
    for head, relation, tail in asked:
        for others in [(each, relation, tail) for each in candidates], [(head, relation, each) for each in candidates]:
            bar = distance(head, relation, tail) + 1e-5
            ranks.append(1 + sum(distance(*other) <= bar for other in others if other not in known))
    hits = {f"hits@{k}": np.mean(np.array(ranks) <= k) for k in (1, 3, 10)}
    return {"mr": np.mean(ranks), "mrr": np.mean(1 / np.array(ranks)), **hits}


def test_ranks_completions_and_the_export_of_a_moved_run(graph, tmp_path, monkeypatch):
    twins = "".join(f"twin-{n}\t{text}\n" for n, (_, text) in enumerate(rows_of(graph["data.entities"])[:20]))
    graph["data.entities"].write_text(graph["data.entities"].read_text() + twins)  # they tie with their originals
    described, triples = dict(rows_of(graph["data.entities"])), rows_of(graph["data.train"])
    (valid := tmp_path / "valid.tsv").write_text("".join("\t".join(row) + "\n" for row in triples[::9]))
    settings = graph | {"data.eval": valid, "steps": 300, "optimizer.lr": 5e-3, "objective.pooling": "mean"}
    result = plm("train", "kepler", *arguments(settings), f"out={tmp_path / 'run'}")
    assert result.returncode == 0, result.stderr
    run = (tmp_path / "run").rename(tmp_path / "moved")
    graph["data.train"].unlink()
    monkeypatch.setattr("plm_jax.links._CHUNK", 32)
    expected = brute_force(model := plm_jax.load(run), described, triples[::9], set(triples))
    found = model.evaluate()
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["hits@10"] > 0.6 > found["hits@1"]

    (tmp_path / "seen.tsv").write_text("\t".join(triples[1]))
    with pytest.raises(UserError, match="was trained on every triple"):
        model.evaluate(tmp_path / "seen.tsv")

    # New entities alone are the candidates, and their own triples the filter.
    new = {"a": "The cat in the forest", "b": "The forest.", "c": "The owl in the market", "d": "The market."}
    asked = [("a", "lives_in", "b"), ("c", "lives_in", "d"), ("c", "lives_in", "b")]
    for name, rows in ("new.tsv", new.items()), ("test.tsv", asked):
        (tmp_path / name).write_text("".join("\t".join(row) + "\n" for row in rows))
    found = plm_jax.load(run, data={"entities": tmp_path / "new.tsv"}).evaluate(tmp_path / "test.tsv")
    assert found["mr"] == pytest.approx(brute_force(model, new, asked, set(asked))["mr"])
    with pytest.raises(UserError, match=r"test.tsv, line 1: the entity 'a' has no description"):
        model.evaluate(tmp_path / "test.tsv")

    queries = "head,relation,tail,description\ncat-forest,lives_in,?,\n,lives_in,market,\n"
    queries += "new,lives_in,,The cat purrs in the forest\n"
    (tmp_path / "queries.csv").write_text(queries)
    result = plm("predict", run, tmp_path / "queries.csv")
    assert result.returncode == 0, result.stderr
    first, second, third = map(json.loads, result.stdout.splitlines())
    x, table = vectors_of(model, described)
    for found, given, side, sign in (first, "cat-forest", "tail", 1), (second, "market", "head", -1):
        scores = {
            name: 4 - np.linalg.norm(x[given] + sign * table["lives_in"] - x[name]) for name in x if name != given
        }
        assert [each["score"] for each in found["candidates"]] == pytest.approx(
            sorted(scores.values())[:-11:-1], abs=2e-4
        )
        assert scores[found[side]] == pytest.approx(max(scores.values()), abs=1e-4)
        for each in found["candidates"]:
            assert each["known"] == ((given, "lives_in", each["entity"])[::sign] in triples)
    assert third["head"] == "new"  # it has the first's description, and so may have that entity as an answer
    assert [each["score"] for each in third["candidates"] if each["entity"] != "cat-forest"][:9] == pytest.approx(
        [each["score"] for each in first["candidates"]][:9], abs=2e-4
    )
    with pytest.raises(UserError, match="record 1: leave either the head or the tail open"):
        model.predict([("cat-forest", "lives_in", "forest")])

    model.export(tmp_path / "export")
    np.testing.assert_allclose(
        plm_jax.load(tmp_path / "export").embed(["The cat"]), model.embed(["The cat"]), atol=1e-5
    )


def opened(files):
    return Graph.open(Data(**{key[5:]: str(path) for key, path in files.items()}), TokenizerSettings(vocab_size=320))


def test_files_as_people_save_them_give_the_same_graph(tmp_path):
    files = write_graph(tmp_path)
    expected, triples, entities = (
        opened(files).identity(),
        rows_of(files["data.train"]),
        rows_of(files["data.entities"]),
    )
    forms = {
        "a.txt": "\ufeff" + "".join(" ".join(row) + "\r\n\r\n" for row in triples[::-1] + triples[:3]),
        "b.csv": "My graph\n\nTail;Relation;Head\n" + "".join(";".join(row[::-1]) + "\n" for row in triples),
        "c.jsonl": "".join(
            json.dumps(dict(zip(("subject", "predicate", "object"), row, strict=True))) + "\n" for row in triples
        ),
    }
    for name, content in forms.items():
        (tmp_path / name).write_text(content, "utf-8", newline="")
        assert opened(files | {"data.train": tmp_path / name}).identity() == expected, name
    (tmp_path / "tabs.txt").write_text(
        "".join(f"{name}\t{text.replace(' ', chr(9), name < 'd')}\n" for name, text in entities)
    )
    assert opened(files | {"data.entities": tmp_path / "tabs.txt"}).identity() == expected


@pytest.mark.parametrize(
    ("key", "line", "message"),
    [
        ("data.train", "garden\tmarket\tnear", "line 193: the entity 'near' has no description"),
        ("data.train", "garden\tnear", "line 193: this has no tail"),
        ("data.train", "garden\tnear\tmarket\t0.5", "line 193: this has more fields than head"),
        ("data.entities", "second line of a quoted text", "line 57: this has no description"),
        ("data.entities", "garden\tAgain", "line 57: 'garden' is described twice"),
        ("data.entities", "lone", "line 57: this has no description"),
    ],
)
def test_a_bad_row_is_named(tmp_path, key, line, message):
    files = write_graph(tmp_path)
    files[key].write_text(files[key].read_text() + line + "\n")
    with pytest.raises(UserError, match=message):
        opened(files)


def test_a_comma_in_a_description_is_not_lost(tmp_path):
    (tmp_path / "entities.csv").write_text("a,a cat, small\nb,a dog, large\n")
    with pytest.raises(UserError, match="line 1: this has more fields than id, description"):
        opened(write_graph(tmp_path) | {"data.entities": tmp_path / "entities.csv"})


def test_other_objectives_refuse_a_graphs_keys(graph):
    with pytest.raises(UserError, match=r"takes no data\.entities"):
        experiment(graph)


def test_hosts_build_disjoint_rows_of_one_batch(graph):
    batches = Batches(experiment(graph | {"batch_size": 40}, "kepler").streams[-1], 0)
    whole = batches.shuffled(2, Split())["triples"]["ids"][0]
    halves = [batches.shuffled(2, Split(devices=2, host=host, hosts=2))["triples"]["ids"][0] for host in (0, 1)]
    np.testing.assert_array_equal(np.concatenate(halves), whole)


def test_the_builder_aligns_drops_and_splits(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        (f"Q{h}", f"P{r}", f"Q{(h + step) % 700}") for h, r, step in rng.integers([0, 0, 1], [700, 4, 9], (2500, 3))
    ]
    texts = [f"Q{n}\tthe entity of number {n}\n" for n in range(3, 690)] + [
        "Q0\ttoo short\nQ1\t北京是中国的首都\nQ2\nQ5\tit is described a second time\n"
    ]
    (tmp_path / "triples.txt").write_text("".join("\t".join(row) + "\n" for row in rows))
    (tmp_path / "texts.txt").write_text("".join(texts), "utf-8")
    result = plm(
        "build-graph", tmp_path / "triples.txt", tmp_path / "texts.txt", out := tmp_path / "out", "--held-out", 60
    )
    counts, described = json.loads(result.stdout), dict(rows_of(out / "entities.tsv"))
    usable = {f"Q{n}" for n in (1, *range(3, 690))}
    aligned = {row for row in rows if {row[0], row[2]} <= usable}
    assert (counts["descriptions too short"], counts["triples"]) == (2, len(aligned))
    assert (described["Q1"], described["Q5"]) == ("北京是中国的首都", "the entity of number 5")

    def split(kind):
        parts = [set(rows_of(out / f"{kind}_{part}.tsv")) for part in ("train", "valid", "test")]
        return parts, [{name for row in part for name in row[::2]} for part in parts]

    (train, valid, test), entities = split("transductive")
    assert (train | valid | test, len(valid), len(test), len(train)) == (aligned, 60, 60, len(aligned) - 120)
    assert entities[0] == set(described)
    (train, valid, test), entities = split("inductive")
    assert train | valid | test < aligned
    assert min(len(valid), len(test)) >= 60
    assert sum(map(len, entities)) == len(set.union(*entities))
    with pytest.raises(UserError, match="exists and is not empty"):
        plm_jax.build_graph(tmp_path / "triples.txt", tmp_path / "texts.txt", out)
