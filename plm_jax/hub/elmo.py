"""ELMo as its authors publish it: options.json beside weights in HDF5."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from plm_jax.data.word_tokenizer import BYTES, CHARACTERS, MARKS, WORD_LENGTH
from plm_jax.errors import UserError
from plm_jax.models.architecture import STYLES, Architecture, BiLmShape
from plm_jax.transfer import Weights, check_shapes

_WORDS = "backbone/embeddings/"


def elmo_files(path: Path) -> tuple[Path, Path] | None:
    """Takes the weights' file, or a folder with one model. Released files are named NAME_options and NAME_weights."""
    found = [path] if path.suffix == ".hdf5" and path.is_file() else sorted(path.glob("*weights*.hdf5"))
    if not found:
        return None
    if len(found) > 1:
        raise UserError(f"{path} holds several ELMo models. Name the .hdf5 file of one.")
    own = found[0].name.partition("weights")[0] + "options.json"
    options = next((file for name in (own, "options.json") if (file := found[0].with_name(name)).is_file()), None)
    if options is None:
        raise UserError(f"{found[0]} needs its options.json beside it.")
    return options, found[0]


def read_options(path: Path) -> Architecture:
    try:
        options = json.loads(path.read_bytes())
        words, lstm = options["char_cnn"], options["lstm"]
        if words["max_characters_per_token"] != WORD_LENGTH or words["activation"] not in ("relu", "tanh"):
            raise ValueError(f"words must have {WORD_LENGTH} characters, and filters relu or tanh")
        shape = BiLmShape(
            tuple((int(size), int(count)) for size, count in words["filters"]),
            words.get("n_highway") or 0,
            words["embedding"]["dim"],
            words["activation"],
            bool(lstm["use_skip_connections"]),
            lstm.get("cell_clip"),
            lstm.get("proj_clip"),
        )
        sizes = lstm.get("n_layers", 1), 2 * lstm["projection_dim"], 1, lstm["dim"], 512
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} does not hold options of an ELMo that can be loaded: {error!r}.") from None
    return Architecture(
        len(MARKS) + BYTES, *sizes, norm_eps=1e-5, dropout=0.1, attention_dropout=0.1, bilm=shape, **STYLES["elmo"]
    )


def _tensors(arch: Architecture) -> Iterator[tuple[str, tuple[int, ...], list[str]]]:
    """Each of theirs with its shape, and those of ours that it holds, one above the other."""
    assert arch.bilm
    shape, half, cell, features = arch.bilm, arch.width // 2, arch.mlp_width, arch.bilm.features
    yield "char_embed", (CHARACTERS, shape.character_width), [f"{_WORDS}characters/embedding"]
    layers = [
        (f"CNN/_cnn_{number}", (1, size, shape.character_width, count), f"filters_{number}")
        for number, (size, count) in enumerate(shape.filters)
    ]
    for number in range(shape.highways):  # what they call "carry" weights the transformed branch
        for theirs, own in ("carry", "gate"), ("transform", "transform"):
            layers.append((f"CNN_high_{number}/_{theirs}", (features, features), f"{own}_{number}"))  # type: ignore[arg-type]
    for theirs, sizes, own in layers + [("CNN_proj/_proj", (features, half), "projection")] * (features != half):
        yield theirs.replace("/", "/W"), sizes, [f"{_WORDS}{own}/kernel"]
        yield theirs.replace("/", "/b"), sizes[-1:], [f"{_WORDS}{own}/bias"]
    for number, direction in enumerate(("backbone/forward", "backbone/backward")):
        for layer in range(arch.layers):
            group = f"RNN_{number}/RNN/MultiRNNCell/Cell{layer}/LSTMCell"
            yield (
                f"{group}/W_0",
                (2 * half, 4 * cell),
                [f"{direction}/{own}_{layer}/kernel" for own in ("input", "recurrent")],
            )
            yield f"{group}/B", (4 * cell,), [f"{direction}/input_{layer}/bias"]
            yield f"{group}/W_P_0", (cell, half), [f"{direction}/out_{layer}/kernel"]


def import_elmo(path: Path, arch: Architecture) -> Weights:
    import h5py

    tensors = list(_tensors(arch))
    weights: Weights = {}
    try:
        with h5py.File(path, "r") as file:
            found = {name: getattr(file.get(name), "shape", None) for name, _, _ in tensors}
            check_shapes({n: s for n, s in found.items() if s}, {name: shape for name, shape, _ in tensors}, str(path))
            for name, shape, own in tensors:
                array = np.asarray(file[name], np.float32).reshape((-1, shape[-1]) if len(shape) > 1 else shape)
                weights |= dict(zip(own, np.split(array, len(own)), strict=True))
    except OSError as error:
        raise UserError(f"{path} is damaged ({error}). Delete it, and fetch it again.") from None
    return weights


def export_elmo(weights: Weights, arch: Architecture, folder: Path) -> None:
    import h5py

    assert arch.bilm
    shape = arch.bilm
    with h5py.File(folder / "weights.hdf5", "w") as file:
        for name, sizes, own in _tensors(arch):
            file[name] = np.concatenate([weights[each] for each in own]).reshape(sizes)
    words: dict[str, Any] = {
        "activation": shape.activation,
        "embedding": {"dim": shape.character_width},
        "filters": shape.filters,
    }
    words |= {"max_characters_per_token": WORD_LENGTH, "n_characters": CHARACTERS + 1, "n_highway": shape.highways}
    lstm = {"dim": arch.mlp_width, "projection_dim": arch.width // 2, "n_layers": arch.layers}
    clips = {"cell_clip": shape.cell_clip, "proj_clip": shape.output_clip, "use_skip_connections": shape.skip}
    (folder / "options.json").write_text(json.dumps({"char_cnn": words, "lstm": lstm | clips}, indent=1))
