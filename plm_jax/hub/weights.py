"""Safetensors files to our parameters and back."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax.traverse_util import flatten_dict

from plm_jax.console import say
from plm_jax.errors import UserError
from plm_jax.hub.configs import Published
from plm_jax.hub.download import WEIGHTS, weight_files
from plm_jax.hub.heads import class_ending, output_names
from plm_jax.hub.names import FAMILIES, Family
from plm_jax.models.architecture import Architecture
from plm_jax.models.heads import TokenHead
from plm_jax.models.transformer import Compute, Encoder, Memory
from plm_jax.transfer import LAYERS, WORD_BIAS, WORD_TABLE, Weights, check_shapes, subtrees

_OLD_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_TIED_TABLES = "decoder.weight", "vocab_projector.weight", "lm_head.weight", "embed_tokens.weight"
_ENDINGS = {"next_sentence_head": "ForPreTraining", "discriminator_head": "ForPreTraining", "token_head": "ForMaskedLM"}
_ENDINGS["decoder"] = "ForConditionalGeneration"
_FLOATS: dict[str, Any] = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": jnp.bfloat16}
_BUFFERS = ("position_ids", "token_type_ids", ".attn.bias", ".attn.masked_bias")


def import_weights(folder: Path, config: Published, arch: Architecture, origin: str) -> Weights:
    """The encoder must be whole. A head is taken if any of it is there, and then must be whole too.

    The layers stay views of the files, in their saved type, so that a host reads only the parts that it needs.
    """
    theirs, family = _read(folder, origin), FAMILIES[config["model_type"]]
    if ending := class_ending(config):
        family = family.for_task(ending)
    root = family.root if any(name.startswith(family.root) for name in theirs) else ""
    shapes = _shapes(arch, len(output_names(config)), config["model_type"] == "bart")
    tensors = family.tensors(arch, list(shapes), root)

    # A tied table or bias is saved under one of its two names, or under both.
    first_name = {parts[0]: name for name, parts in tensors.items()}
    for endings, own in (_TIED_TABLES, WORD_TABLE), (("decoder.bias",), WORD_BIAS):
        for name in [name for name in theirs if name.endswith(endings) and name not in tensors and own in first_name]:
            theirs.setdefault(first_name[own], theirs.pop(name))

    theirs = _as_linear(theirs, tensors, family)
    present = {"backbone"} | subtrees(parts[0] for name, parts in tensors.items() if name in theirs)
    tensors = {name: parts for name, parts in tensors.items() if subtrees(parts) <= present}
    needed = {}
    for name, parts in tensors.items():
        rows, *others = _turned(parts[0], np.broadcast_to(0, shapes[parts[0]])).shape
        needed[name] = (rows * len(parts), *others)
    check_shapes({name: tensor.shape for name, tensor in theirs.items()}, needed, origin)

    buffers = _BUFFERS if np.any(theirs.get("final_logits_bias")) else (*_BUFFERS, "final_logits_bias")  # BART's
    left = [name for name in theirs if name not in tensors and not name.endswith(buffers)]
    if extra := [
        name
        for name in left
        if name.startswith((f"{root}encoder.", f"{root}layers.", f"{root}transformer.", f"{root}h."))
    ]:
        raise UserError(f"{origin} has encoder weights that its config.json has no place for, such as {extra[0]}.")
    if left:
        say(f"Not loaded from {origin}: {', '.join(left)}.")
    return {
        own: _turned(own, part if own.startswith(LAYERS) else np.array(part, np.float32))
        for name, parts in tensors.items()
        for own, part in zip(parts, np.split(theirs[name], len(parts)), strict=True)
    }


def export_weights(weights: Weights, family: Family, arch: Architecture, task: str = "") -> tuple[Weights, str]:
    """Their tensors, and the class of transformers that holds them all. `task` is how a task's class name ends."""
    family = family.for_task(task) if task else family
    if "token_head" in subtrees(weights):  # no class holds both
        weights = {name: array for name, array in weights.items() if not name.startswith("discriminator_head/")}
    held = [own for parts in family.tensors(arch, list(weights), "").values() for own in parts]
    if left := sorted(subtrees(weights.keys() - set(held))):
        say(f"transformers' {family.classes} has no place for {', '.join(left)}, so the export leaves that out.")
    heads = subtrees(held)
    ending = task or next(
        (_ENDINGS[head] for head in _ENDINGS if head in heads), "LMHeadModel" if arch.causal else "Model"
    )
    tensors = family.tensors(arch, held, "" if ending == "Model" else family.root)
    stacked = {name: np.concatenate([_turned(own, weights[own]) for own in parts]) for name, parts in tensors.items()}
    return {
        name: np.ascontiguousarray(tensor, np.float32) for name, tensor in _as_linear(stacked, tensors, family).items()
    }, family.classes + ending


def _as_linear(theirs: Weights, tensors: dict[str, list[str]], family: Family) -> Weights:
    """With outputs first in every matrix, or back again."""
    turn = {name: parts[0] for name, parts in tensors.items() if family.inputs_first}
    return {name: _turned(turn.get(name, ""), tensor) for name, tensor in theirs.items()}


def _turned(own: str, array: np.ndarray) -> np.ndarray:
    return array.T if own.endswith("/kernel") else array


def _read(folder: Path, origin: str) -> Weights:
    tensors = {}
    for path in weight_files(folder):
        if not path.exists() and path.name != WEIGHTS:
            raise UserError(f"{origin} has no {path.name}. Fetch or copy it again.")
        if not path.exists():
            raise UserError(
                f"{origin} has no {path.name}. Pickled weights (.bin) can run code, so they are not read; "
                "transformers' save_pretrained converts them."
            )
        try:
            for name, tensor in _mapped_tensors(path):
                ending = ".".join(name.split(".")[-2:])
                tensors[name.removesuffix(ending) + _OLD_ENDINGS.get(ending, ending)] = tensor
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Delete it, and fetch or save it again.") from None
    return tensors


def _mapped_tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """The library hands out copies only. It does check that the tensors fill the file, without a gap."""
    with safetensors.safe_open(path, "numpy") as file:
        content = np.memmap(path, np.uint8, "r").view(np.ndarray)
        start = 8 + int.from_bytes(content[:8].tobytes(), "little")
        for name in file.offset_keys():
            entry = file.get_slice(name)
            if dtype := _FLOATS.get(entry.get_dtype()):
                tensor = np.ndarray(entry.get_shape(), dtype, content, start)
            else:
                tensor = file.get_tensor(name)
            start += tensor.nbytes
            yield name, tensor


def _shapes(arch: Architecture, outputs: int, with_decoder: bool) -> dict[str, tuple[int, ...]]:
    """Of every parameter that a published model may bring."""

    def initial(key: jax.Array) -> dict:
        ids = jnp.ones((1, 1), np.int32)
        vectors, encoder = Encoder(arch, Compute()).init_with_output(key, ids, ids)
        head = TokenHead(arch, Compute()).init(key, vectors, encoder["params"]["embeddings"]["words"]["embedding"])
        parts = {"backbone": encoder, "token_head": head}
        if with_decoder:
            parts["decoder"] = Encoder(arch.decoder(), Compute()).init(
                key, ids, ids, words=vectors, memory=Memory(vectors, ids)
            )
        return flatten_dict({name: part["params"] for name, part in parts.items()}, sep="/")

    shapes = {name: leaf.shape for name, leaf in jax.eval_shape(initial, jax.random.key(0)).items()}
    shapes |= {name.replace("token_head", "transform"): shape for name, shape in shapes.items()}
    dense = {"pooler": arch.width, "next_sentence_head": 2, "classifier": outputs}
    for name, features in (dense | {"discriminator_head/dense": arch.width, "discriminator_head/out": 1}).items():
        shapes |= {f"{name}/kernel": (arch.width, features), f"{name}/bias": (features,)}
    return shapes
