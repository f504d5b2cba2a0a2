"""Checks that masked regions learn: on a detector's real features, and on scenes constructed from digits.

    python bench/regions.py OUT [--features FOLDER_OF_NPZ]

Real features: MRFR on held-out images, beside predicting the training regions' mean.
Constructed scenes: three of scikit-learn's handwritten digits (Alpaydin and Kaynak 1998) in a row. A region's features
are its pixels, its distribution comes from a logistic regression, and the caption names the digits from the left.
Held-out scenes have digits of their own. Both presets train on true captions, and on captions shuffled among scenes.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import plm_jax
from plm_jax.config import load_config
from plm_jax.data.batches import Batches, Split
from plm_jax.experiment import set_up
from plm_jax.objectives.masking import Examples

NAMES = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
SMALL = {"model.size": "tiny", "model.layers": 2, "model.dropout": 0, "optimizer.lr": 1e-3, "log.every": 100}


def write_scenes(folder, counts):
    pixels, digits = load_digits(return_X_y=True)
    pixels, rng = pixels / 16, np.random.default_rng(0)
    sides = np.split(rng.permutation(len(digits)), [1400])
    detected = LogisticRegression(C=10, max_iter=1000).fit(pixels[sides[0]], digits[sides[0]]).predict_proba(pixels)
    boxes = np.array([[8 * place, 0, 8 * place + 8, 8] for place in range(3)])
    captions = {"true": [], "shuffled": []}
    for (name, count), side in zip(counts.items(), sides, strict=True):
        (folder / name).mkdir(parents=True)
        scenes = rng.choice(side, (count, 3))
        for number, scene in enumerate(scenes):
            arrays = {"features": pixels[scene], "soft_labels": np.pad(detected[scene], ((0, 0), (1, 0)))}
            np.savez(folder / name / f"{name}{number}.npz", boxes=boxes, image_w=24, image_h=8, **arrays)
        for kind, own in ("true", scenes), ("shuffled", rng.permutation(scenes)):
            captions[kind] += [
                f"{name}{n}\t{' '.join(NAMES[d] for d in digits[scene])}\n" for n, scene in enumerate(own)
            ]
    for kind, lines in captions.items():
        (folder / f"{kind}.tsv").write_text("".join(lines))


def constructed(out):
    if not (scenes := out / "scenes").exists():
        write_scenes(scenes, {"train": 6000, "eval": 1000})
    for preset in "uniter", "km-bart":
        for kind in "true", "shuffled":
            data = {"train": scenes / "train", "eval": scenes / "eval", "captions": scenes / f"{kind}.tsv"}
            run = plm_jax.train(preset, **SMALL, data=data, steps=1200, batch_size=64, out=out / f"{preset}-{kind}")
            print(f"{preset}, {kind} captions: {plm_jax.load(run).evaluate()['region_accuracy']:.1%} of hidden regions")


def real(out, features):
    only = {f"objective.{name}": 0 for name in ("mlm", "mrc_kl", "itm")}
    settings = SMALL | only | {"data.train": features, "data.held_out": 0.25, "steps": 400, "batch_size": 16}
    run = plm_jax.train("uniter", **settings, out=out / "real")

    experiment = set_up(load_config("uniter", settings))
    images, objective = experiment.corpus, experiment.objective
    mean = images.train["features"].mean(axis=0, dtype=np.float64)
    batches = Batches(objective.streams(images, 62, len(images.held_out["images"]), train=False), 0)
    fields = {name: array[0] for name, array in batches.in_order(0, Split())["examples"].items()}
    errors = ((fields["features"] - mean) ** 2).mean(axis=-1)
    masked = objective.mask_regions(
        fields, fields["is_region"], Examples.packed(fields["seeds"], fields["segments"]), False
    )
    print(
        f"MRFR on {int(masked.chosen.sum())} regions of {len(images.held_out['images'])} held-out images: "
        f"{plm_jax.load(run).evaluate()['mrfr']:.3f}, against {errors[masked.chosen].mean():.3f} for the mean"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--features")
    options = parser.parse_args()
    if options.features:
        real(options.out, options.features)
    constructed(options.out)


if __name__ == "__main__":
    main()
