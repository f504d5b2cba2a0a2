"""A made-up language, and ways to look at runs."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np

from plm_jax.bucket import locate

PLM = str(Path(sys.executable).with_name("plm"))
BY_THE_CLOCK = "tokens_per_second", "mfu", "input_wait"
SOUNDS = {"cat": "purrs", "dog": "barks", "cow": "moos", "owl": "hoots", "bee": "hums", "frog": "croaks"}
PLACES = ["garden", "kitchen", "forest", "village", "harbour", "mountain", "library", "market"]


def make_documents(count, seed=0):
    """Distinct documents of one to six lines, in which an animal decides its sound."""
    rng = random.Random(seed)

    def sentence():
        animal = rng.choice(list(SOUNDS))
        return f"The {animal} {SOUNDS[animal]} in the {rng.choice(PLACES)}."

    return [
        "\n".join([*(sentence() for _ in range(rng.randint(1, 5))), f"Page {seed}-{number}."])
        for number in range(count)
    ]


def arguments(overrides):
    return [f"{key}={value}" for key, value in overrides.items()]


def plm(*words, devices=1, **options):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.run([PLM, *map(str, words)], capture_output=True, text=True, env=environment, **options)


def logged(run):
    """The run's figures, without those that depend on the clock."""
    rows = map(json.loads, (locate(run) / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if key not in BY_THE_CLOCK} for row in rows]


def losses(run):
    return [row["loss"] for row in logged(run) if row["step"]]


def saved_state(model):
    import jax

    from plm_jax.checkpoint import restore, saved_shapes
    from plm_jax.folder import find_checkpoint
    from plm_jax.sharding import make_mesh, with_placement

    checkpoint = find_checkpoint(model, last=True)[1]
    return [
        np.asarray(leaf)
        for leaf in jax.tree.leaves(restore(checkpoint, with_placement(saved_shapes(checkpoint), make_mesh())))
    ]


def assert_identical(run, other):
    assert logged(run) == logged(other)
    for ours, theirs in zip(saved_state(run), saved_state(other), strict=True):
        assert ours.tobytes() == theirs.tobytes()


def experiment(overrides, preset="fast"):
    from plm_jax.config import load_config
    from plm_jax.experiment import set_up

    return set_up(load_config(preset, overrides))


def batch_at(setup, step, split=None, seed=0):
    from plm_jax.data.batches import Batches, Split

    return Batches(setup.streams[-1], seed).shuffled(step, split or Split())


def one_epoch(setup):
    """The fields of each batch of the first stream, in the text's order and without the micro-batch axis."""
    from plm_jax.data.batches import Batches, Split

    batches = Batches(setup.streams[-1], 0)
    for index in range(batches.once_through()):
        yield {name: array[0] for name, array in next(iter(batches.in_order(index, Split()).values())).items()}


def stored_documents(shards, tokenizer):
    return [
        tokenizer.decode(tokens.tolist()).removeprefix(" ")
        for shard in shards
        for tokens in np.split(shard.tokens, shard.documents[1:-1])
    ]


def interrupt_at(monkeypatch, step):
    """Presses Ctrl-C, once, while the given step is under way."""
    import signal

    from plm_jax import loop

    rate, pending = loop.learning_rate, [step]

    def watching(settings, current, steps):
        if current in pending:
            pending.clear()
            signal.raise_signal(signal.SIGINT)
        return rate(settings, current, steps)

    monkeypatch.setattr(loop, "learning_rate", watching)


TASKS = ("classify", "regress", "tag", "span", "choice")


def make_records(task, count, seed=0):
    """Labelled records in the made-up language, of uneven length, that a tiny model can learn."""
    rng = random.Random(seed)
    records = []
    for _ in range(count):
        animal, other = rng.sample(list(SOUNDS), 2)
        places = rng.choices(PLACES, k=rng.randint(1, 3))
        text = f"The {animal} {SOUNDS[animal]} in the {' in the '.join(places)}"
        kinds = {animal: "B-animal", **dict.fromkeys(PLACES, "B-place")}
        choices = rng.sample([f"The {animal} {SOUNDS[animal]}", f"The {other} in the {places[0]}", "Page"], 3)
        asked = rng.random() < 0.8
        context = text if asked else f"The {animal} in the {places[0]}"
        answers = [{"text": SOUNDS[animal], "answer_start": 5 + len(animal)}] * asked
        records.append(
            {
                "classify": {"text": text, "label": animal},
                "regress": {"text": text, "score": 1000.0 * list(SOUNDS).index(animal)},
                "tag": {"tokens": text.split(), "tags": [kinds.get(word, "O") for word in text.split()]},
                "span": {"question": f"The {animal}", "context": context, "answers": answers},
                "choice": {
                    "text": places[-1],
                    "choices": choices,
                    "label": choices.index(f"The {animal} {SOUNDS[animal]}"),
                },
            }[task]
        )
    return records


def make_paraphrases(count, seed=0):
    """Two ways to speak of an animal in a place."""
    rng = random.Random(seed)
    scenes = [(rng.choice(list(SOUNDS)), rng.choice(PLACES), rng.choice(PLACES)) for _ in range(count)]
    return [
        {"text": f"The {animal} {SOUNDS[animal]} in the {place}", "text_pair": f"{place} {other} in the {animal}"}
        for animal, place, other in scenes
    ]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path


def write_graph(folder):
    """Each animal in each place is an entity. It lives in that place, and sounds like its kind elsewhere."""
    entities = {place: f"The {place}" for place in PLACES}
    entities |= {f"{a}-{place}": f"The {a} {SOUNDS[a]} in the {place}" for a in SOUNDS for place in PLACES}
    triples = [(f"{animal}-{place}", "lives_in", place) for animal in SOUNDS for place in PLACES]
    triples += [(f"{a}-{one}", "sounds_like", f"{a}-{other}") for a in SOUNDS for one in PLACES for other in PLACES[:3]]
    for name, rows in ("entities", entities.items()), ("triples", triples):
        (folder / f"{name}.tsv").write_text("".join("\t".join(row) + "\n" for row in rows), "utf-8")
    return {"data.train": folder / "triples.tsv", "data.entities": folder / "entities.tsv"}


def make_conversations(count, seed=0):
    """Each is about one animal."""
    rng = random.Random(seed)

    def messages(animal):
        texts = (
            f"The {animal} {SOUNDS[animal]}" + f" in the {rng.choice(PLACES)}" * rng.randint(0, 1) for _ in range(9)
        )
        return [{"role": ("user", "assistant")[turn % 2], "content": next(texts)} for turn in range(rng.randint(2, 5))]

    return [{"messages": messages(animal), "label": animal} for animal in rng.choices(list(SOUNDS), k=count)]


def write_scenes(folder, count=120):
    """A region is an animal. Its features and its distribution say which, and the caption lists them."""
    rng, animals, captions = np.random.default_rng(0), list(SOUNDS), []
    (folder / "images").mkdir()
    for number in range(count):
        kinds = np.full(rng.choice([2, 3, 4, 20]), rng.integers(6))
        corners = rng.uniform(0, 50, (len(kinds), 2))
        np.savez(
            folder / f"images/{number}.npz",
            features=np.eye(6)[kinds] + rng.normal(0, 0.05, (len(kinds), 6)),
            boxes=np.hstack([corners, corners + 20]),
            soft_labels=0.93 * np.eye(7)[kinds + 1] + 0.01,
            image_w=100,
            image_h=80,
        )
        captions.append(f"{number}.jpg\tThe {animals[kinds[0]]} {SOUNDS[animals[kinds[0]]]}\n")
    (folder / "captions.tsv").write_text("".join(captions), "utf-8")
    return {"data.train": folder / "images", "data.captions": folder / "captions.tsv", "objective.mask_rate": 0.5}


def started(setup, scale=5):
    """The objective with random parameters, large enough that every input matters, and its first batch's fields."""
    import jax

    from plm_jax.step import initial_params, micro_batch

    batch = batch_at(setup, 1)
    params = jax.jit(initial_params, static_argnums=0)(setup.objective, 0, batch)
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda array: np.asarray(array) + np.float32(0.02 * scale) * rng.standard_normal(array.shape, "f4"), params
    )
    return params, micro_batch(batch)


def terms_of(objective, params, batch, train=True):
    import jax

    from plm_jax.objective import summarize

    return summarize(jax.jit(lambda p: objective.apply({"params": p}, batch, train=train, progress=0.0))(params))


def on_module(objective, params, function, *inputs):
    """`function(module, *inputs)`, compiled."""
    import jax

    return jax.device_get(jax.jit(lambda p, *x: objective.apply({"params": p}, *x, method=function))(params, *inputs))
