"""UNITER's and KM-BART's terms against hand calculations, and the files of regions and captions."""

import base64
import json

import numpy as np
import pytest
from scipy import special

import plm_jax
from plm_jax.data.images import Images
from plm_jax.errors import UserError
from plm_jax.models.transformer import Memory
from plm_jax.objectives.masking import Examples
from plm_jax.settings import Data, TokenizerSettings

from support import SOUNDS, batch_at, experiment, on_module, started, terms_of, write_scenes


@pytest.fixture(scope="module")
def scenes(small, tmp_path_factory):
    return small | write_scenes(tmp_path_factory.mktemp("scenes")) | {"model.dropout": 0, "objective.region_rate": 0.4}


def dense(x, layer):
    return x @ layer["kernel"] + layer.get("bias", 0)


def normed(x, layer):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * layer["scale"] + layer["bias"]


def transformed(x, head):
    x = dense(x, head["dense"])
    return normed(x * special.ndtr(x), head["norm"])


def divergence(wanted, logits):
    wanted = wanted / wanted.sum(-1, keepdims=True, dtype=float)
    return special.rel_entr(wanted, special.softmax(logits, axis=-1)).sum(-1).mean()


def corrupted(objective, fields, words, regions):
    """What the shared pieces, which have tests of their own, choose."""
    examples = Examples.packed(fields["seeds"], fields["segments"])
    masked = objective.mask(fields | {"ids": np.where(words, fields["ids"], 0)}, examples, train=True)
    regions = objective.mask_regions(fields, fields["is_region"] & regions, examples, True)
    return np.where(words, masked.ids, fields["ids"]), masked, np.asarray(regions.chosen), np.asarray(regions.zeroed)


def test_uniters_terms_equal_a_hand_calculation(scenes):
    setup = experiment(scenes | {"objective.mrc": 1, "batch_size": 24}, "uniter")
    params, batch = started(setup)
    fields, words, own = batch["examples"], params["backbone"]["embeddings"], params["region_embeddings"]
    segments, is_region = fields["segments"], fields["is_region"]
    purposes = np.take_along_axis(fields["purposes"], (segments - 1).clip(0), axis=1)
    ids, masked, chosen, zeroed = corrupted(setup.objective, fields, purposes == 0, purposes == 1)
    positions = np.arange(ids.shape[1]) - np.take_along_axis(fields["starts"], (segments - 1).clip(0), axis=1)

    text = (
        words["words"]["embedding"][ids] + words["positions"]["embedding"][positions] + words["types"]["embedding"][0]
    )
    features = normed(dense(np.where(zeroed[..., None], own["hidden"], fields["features"]), own), own["feature_norm"])
    image = normed(features + normed(dense(fields["boxes"], own["box"]), own["box_norm"]) + own["kind"], own["norm"])
    x = np.where(is_region[..., None], image, normed(text, words["norm"])).astype("f4")
    x = on_module(setup.objective, params, lambda m, x: m.backbone.on_vectors(x, segments, positions, None, None), x)

    guess = (
        transformed(x[chosen], params["feature_head"]["transform"]) @ own["kernel"].T + params["feature_head"]["bias"]
    )
    logits = dense(transformed(x[chosen], params["class_head"]["transform"]), params["class_head"])
    wanted = fields["distributions"][chosen]
    judged = np.argwhere(fields["present"] & (fields["purposes"] == 2))
    match = dense(np.tanh(dense(x[judged[:, 0], fields["starts"][*judged.T]], params["pooler"])), params["match_head"])
    used = np.argwhere(masked.used)
    tokens = transformed(x[used[:, 0], masked.picked[*used.T]], params["token_head"]) @ words["words"]["embedding"].T

    def entropy(logits, labels):
        return -special.log_softmax(logits, axis=-1)[np.arange(len(logits)), labels].mean()

    expected = {
        "mlm": entropy(tokens + params["token_head"]["bias"], masked.targets[masked.used]),
        "mrfr": ((guess - fields["features"][chosen]) ** 2).mean(),
        "mrc": entropy(logits, wanted.argmax(axis=-1)),
        "mrc_kl": divergence(wanted, logits),
        "itm": entropy(match, fields["labels"][*judged.T]),
    }
    expected["loss"] = np.dot(list(expected.values()), [4, 2, 1, 2, 3]) / 12
    found = terms_of(setup.objective, params, batch)
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_km_barts_terms_equal_a_hand_calculation(scenes):
    setup = experiment(scenes, "km-bart")
    params, batch = started(setup)
    fields, table = batch["examples"], params["backbone"]["embeddings"]["words"]["embedding"]
    ids, segments, slots, is_region = (fields[name] for name in ("ids", "segments", "slots", "is_region"))
    shown, _, chosen, zeroed = corrupted(setup.objective, fields, True, True)
    opening, closing, feat, zero = params["markers"]["embedding"]
    image = dense(fields["features"] * ~zeroed[..., None], params["feature_projection"])
    image += dense(fields["boxes"], params["box_projection"])

    def laid_out(ids, regions):
        return np.select(
            [is_region[..., None], slots[..., None] == 1, slots[..., None] == 2],
            [regions, opening, closing],
            table[ids],
        )

    def network(module, source, target):
        return module.decoder(
            ids, segments, words=target, memory=Memory(module.backbone(ids, segments, words=source), segments)
        )

    x = on_module(
        setup.objective, params, network, laid_out(shown, image), laid_out(ids, np.where(chosen[..., None], zero, feat))
    )
    logits = dense(np.tanh(dense(x[chosen], params["slot_head"]["dense"])), params["slot_head"]["out"])
    before = (ids != 0) & (ids != 3)  # the opening token and the caption's own
    lm = -special.log_softmax(x[before] @ table.T, axis=-1)[
        np.arange(before.sum()), np.roll(ids, -1, axis=1)[before]
    ].mean()
    found, mrm = terms_of(setup.objective, params, batch), divergence(fields["distributions"][chosen], logits)
    assert (found["lm"], found["mrm"], found["loss"]) == pytest.approx((lm, mrm, 5 * lm + mrm), rel=1e-4)


def test_the_shares_are_the_papers(scenes):
    setup = experiment(scenes | {"objective.region_rate": 0.15, "batch_size": 4000}, "uniter")
    fields = {name: array[0] for name, array in batch_at(setup, 1)["examples"].items()}
    assert len(setup.corpus.train["images"]) + len(setup.corpus.held_out["images"]) == 120
    purposes, regions = fields["purposes"][fields["present"]], fields["is_region"]
    assert np.bincount(purposes) / 4000 == pytest.approx([4 / 11, 4 / 11, 3 / 11], abs=0.025)
    assert fields["labels"][fields["present"]][purposes == 2].mean() == pytest.approx(0.5, abs=0.04)
    _, _, chosen, zeroed = corrupted(setup.objective, fields, False, True)
    assert not (chosen & ~regions).any()
    assert (chosen.sum() / regions.sum(), zeroed.sum() / chosen.sum()) == pytest.approx((0.15, 0.9), abs=0.015)
    always = setup.objective.clone(settings=setup.objective.settings.model_copy(update={"zero_share": 1}))
    np.testing.assert_array_equal(corrupted(always, fields, False, True)[3], chosen)

    def fits(row, slot):
        own = fields["segments"][row] == slot + 1
        return list(SOUNDS)[fields["classes"][row, own].max() - 1] in setup.corpus.tokenizer.decode(
            fields["ids"][row, own]
        )

    fitting = np.array([fits(*at) for at in np.argwhere(fields["present"])])
    assert fitting[fields["labels"][fields["present"]] == 1].all()
    assert fitting[fields["labels"][fields["present"]] == 0].mean() < 0.25  # another image of the same animal


FEATURES, BOXES = np.arange(6, dtype="<f4").reshape(2, 3), np.array([[0, 0, 50, 20], [20, 10, 100, 40]], "<f4")


def encoded(array):
    return base64.b64encode(array.tobytes()).decode()


def opened(**data):
    return Images.open(Data(held_out=0, **data), TokenizerSettings(vocab_size=300)).train


def test_every_format_gives_the_same_regions(tmp_path):
    tail = f"2\t{encoded(BOXES)}\t{encoded(FEATURES)}"
    (tmp_path / "bottom-up.tsv").write_text(f"\ufeff42\t100\t40\t{tail}\r\n\r\n", "utf-8")
    (tmp_path / "lxmert.tsv").write_text(
        f"COCO_val2014_000000000042\t40\t100\t{encoded(np.array([4, 0]))}\t-\t-\t-\t{tail}\n"
    )
    np.savez(tmp_path / "42.npz", x=FEATURES.T, bbox=BOXES, image_w=100, image_h=40)
    np.savez(
        tmp_path / "coco_val2014_000000000042.npz",
        features=FEATURES,
        norm_bb=BOXES / [100, 40, 100, 40],
        soft_labels=[[0.7, 0.1, 0.2], [0, 1, 0]],
    )
    captions = {
        "coco.json": json.dumps(
            {"images": [{"id": 42}], "annotations": [{"id": 7, "image_id": 42, "caption": "A cat"}]}
        ),
        "karpathy.json": json.dumps(
            {"images": [{"filename": "COCO_val2014_000000000042.jpg", "sentences": [{"raw": "A cat"}]}]}
        ),
        "flickr.token": "42.jpg#0\tA cat\n43.jpg#0\tA dog\n",
        "sheet.csv": "Caption;Image\nA cat;42.JPG\n",
    }
    files = "bottom-up.tsv", "lxmert.tsv", "42.npz", "coco_val2014_000000000042.npz"
    for name, (own, content), classes in zip(files, captions.items(), (None, [5, 1], None, [2, 1]), strict=True):
        (tmp_path / own).write_text(content)
        part = opened(train=tmp_path / name, captions=tmp_path / own)
        np.testing.assert_array_equal(part["features"], FEATURES)
        np.testing.assert_allclose(
            part["boxes"], [[0, 0, 0.5, 0.5, 0.5, 0.5, 0.25], [0.2, 0.25, 1, 1, 0.8, 0.75, 0.6]], 1e-6
        )
        assert (part["classes"].tolist() if "classes" in part else None) == classes
        assert len(part["examples"]) == 1 <= len(part.tokens(0))


def test_captions_never_go_to_the_wrong_image(tmp_path):
    for folder, name, shift in ("a", 0, 0), ("a", 1, 1), ("b", 1, 2):
        (tmp_path / folder).mkdir(exist_ok=True)
        np.savez(tmp_path / folder / f"{name}.npz", features=FEATURES + shift, boxes=BOXES, image_w=1, image_h=1)
    images = [{"id": 1, "file_name": "0.jpg"}, {"id": 0, "file_name": "1.jpg"}]
    annotations = [{"image_id": 1, "caption": "x"}, {"image_id": 0, "caption": "x y z"}]
    (coco := tmp_path / "coco.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    part = opened(train=tmp_path / "a", captions=coco)
    assert len(part.tokens(0)) < len(part.tokens(1))
    with pytest.raises(UserError, match="an earlier image has this name"):
        opened(train=tmp_path / "?/*.npz", captions=coco)
    images = [
        {"filename": f"{n}.jpg", "split": s, "sentences": [{"raw": "x"}]} for n, s in enumerate(("test", "train"))
    ]
    (karpathy := tmp_path / "karpathy.json").write_text(json.dumps({"images": images}))
    np.testing.assert_array_equal(opened(train=tmp_path / "a", captions=karpathy)["features"], FEATURES + 1)


def test_bad_files_are_named_and_run_no_code(tmp_path):
    np.savez(tmp_path / "pickled.npz", features=np.array([{}], object))
    (tmp_path / "cut.tsv").write_text(f"\n1\t100\t40\t2\t{encoded(BOXES)}\t{encoded(FEATURES)[:-5]}\n")
    np.savez(tmp_path / "nan.npz", features=FEATURES * np.nan, boxes=BOXES, image_w=1, image_h=1)
    np.savez(tmp_path / "1.npz", features=FEATURES, boxes=BOXES, image_w=1, image_h=1)
    np.savez(tmp_path / "2.npz", features=FEATURES[:, :2], boxes=BOXES, image_w=1, image_h=1)
    (tmp_path / "captions.tsv").write_text("a\tA cat\n")
    for name, message in {
        "pickled.npz": "allow_pickle",
        "cut.tsv": "line 2",
        "nan.npz": "not finite",
        "?.npz": "one detector",
    }.items():
        with pytest.raises(UserError, match=message):
            opened(train=tmp_path / name)
    with pytest.raises(UserError, match=r"names such as '1.npz', and data.captions such as 'a'"):
        opened(train=tmp_path / "1.npz", captions=tmp_path / "captions.tsv")


def test_what_the_files_cannot_serve_is_refused_and_the_rest_trains(small, tmp_path):
    for number in range(30):
        np.savez(tmp_path / f"{number}.npz", features=FEATURES + number, boxes=BOXES, image_w=100, image_h=40)
    own = small | {"data.train": tmp_path / "*.npz", "data.held_out": 0.3, "objective.region_rate": 0.5}
    with pytest.raises(UserError, match=r"objective.mlm needs captions.*Set objective.mlm=0 objective.itm=0\."):
        experiment(own, "uniter")
    with pytest.raises(UserError, match="km-bart needs captions"):
        experiment(own, "km-bart")
    own |= {"objective.mlm": 0, "objective.itm": 0}
    with pytest.raises(UserError, match=r"objective.mrc_kl needs the detector's distribution"):
        experiment(own, "uniter")
    model = plm_jax.load(plm_jax.train("uniter", **own, objective={"mrc_kl": 0}, out=tmp_path / "run"))
    assert list(model.evaluate()) == list(model.evaluate(tmp_path / "3.npz")) == ["loss", "mrfr"]
    np.savez(tmp_path / "other.npz", features=FEATURES[:, :2], boxes=BOXES, image_w=100, image_h=40)
    with pytest.raises(UserError, match="other features or classes than the model"):
        model.evaluate(tmp_path / "other.npz")
