"""A hub name to a folder in Hugging Face's cache. Only configs, tokenizers and safetensors are ever fetched."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

from plm_jax.errors import UserError
from plm_jax.hub.heads import MODULES, SENTENCE_CONFIG, pooling_files

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def download(name: str, check_config: Callable[[Path], object]) -> Path:
    """`check_config` sees the folder as soon as config.json is there, so that nothing large is fetched in vain."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
    from huggingface_hub.utils import logging

    logging.set_verbosity_error()

    def first_of(*files: str) -> Path | None:
        unreached = None
        for file in files:
            try:
                return Path(hf_hub_download(name, file, revision=folder.name))
            except LocalEntryNotFoundError as error:  # no answer, which is not the same as no such file
                if try_to_load_from_cache(name, file, revision=folder.name) is None:
                    unreached = error
            except EntryNotFoundError:
                continue
        if unreached:
            raise unreached
        return None

    try:
        folder = Path(hf_hub_download(name, "config.json")).parent  # named by its commit, which pins the other files
        check_config(folder)
        first_of("tokenizer_config.json")
        first_of("tokenizer.json", "tokenizer.model", "vocab.txt")
        if (weights := first_of(WEIGHTS, INDEX)) and weights.name == INDEX:
            for shard in weight_files(folder):
                first_of(shard.name)
        with contextlib.suppress(LocalEntryNotFoundError):  # few models have these, and only `embed` reads them
            for name_within in [*pooling_files(folder), SENTENCE_CONFIG] if first_of(MODULES) else []:
                first_of(name_within)
    except UserError:
        raise
    except Exception as error:  # the hub's client, its HTTP library and the disk each have their own
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"'{name}' is not a folder here, and could not be downloaded from huggingface.co: {reason}\n"
            "Check the name and the network. A private model needs HF_TOKEN."
        ) from None
    return folder


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [folder / WEIGHTS]
    try:
        names = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
    except (ValueError, KeyError):
        raise UserError(f"{folder / INDEX} is damaged. Fetch or copy it again.") from None
    return [folder / Path(name).name for name in sorted(names)]
