"""A model at rest, wherever it lies: a run's checkpoint, a Hugging Face folder, or the hub."""

import dataclasses
import functools
import json
import os
import re
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from plm_jax.bucket import locate, name_of
from plm_jax.checkpoint import read_params
from plm_jax.data.tokenizer import Tokenizer, load_tokenizer
from plm_jax.data.word_tokenizer import WordTokenizer
from plm_jax.errors import UserError
from plm_jax.files import fetched
from plm_jax.folder import Record, RunFolder, find_checkpoint
from plm_jax.hub.configs import OWN_KEY, Published, read_config
from plm_jax.hub.download import download
from plm_jax.hub.elmo import elmo_files, import_elmo, read_options
from plm_jax.hub.heads import read_objective, read_pooling
from plm_jax.hub.weights import import_weights
from plm_jax.models.architecture import Architecture
from plm_jax.settings import Config, TokenizerSettings
from plm_jax.transfer import Weights, with_all_words, with_first_layers

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Saved:
    name: str
    arch: Architecture
    tokenizer: Tokenizer
    config: Config  # how it was trained, as far as that is known
    published: Published | None  # the config.json that it or its first ancestor came with
    lineage: dict[str, Any]  # what a run that starts from it records as its parent
    location: Path  # of its weights
    run: RunFolder | None = None
    record: Record | None = None
    whole: "Saved | None" = None  # the model of whose layers it keeps the first

    @property
    def step(self) -> int:
        return int(self.location.name) if self.run else 0

    def weights(self, mesh: Mesh | None = None) -> Weights:
        """All of them: for a run, also the inherited heads that it had no use for.

        They are on the host, unless there is a `mesh` for a run's layers to go straight to.
        """
        if self.whole:
            return with_first_layers(self.whole.weights(mesh), self.arch.layers)
        if self.run:
            return with_all_words(self.run.carried() | read_params(self.location, mesh))
        if self.arch.bilm:
            return import_elmo(self.location, self.arch)
        assert self.published
        return import_weights(self.location, self.published, self.arch, self.name)

    def pooling(self) -> tuple[dict[str, Any], int | None]:
        """The settings with which it embeds sentences, if it was trained to, and its longest input."""
        if (section := self.config.objective)["name"] == "sase":
            return {"pooling": section["pooling"], "normalize": True}, None
        return read_pooling(self.location, self.name)

    def shortened(self, layers: int) -> "Saved":
        if self.arch.bilm or layers > self.arch.layers:
            found = "is a biLM" if self.arch.bilm else f"has {self.arch.layers} layers"
            raise UserError(
                f"Keeping {layers} layers needs a transformer of at least so many, and {self.name} {found}."
            )
        arch = dataclasses.replace(self.arch, layers=layers)
        model = self.config.model.model_copy(update={"layers": layers})
        return dataclasses.replace(self, arch=arch, config=self.config.model_copy(update={"model": model}), whole=self)


def open_saved(model: str | os.PathLike[str], *, last: bool = False) -> Saved:
    path = locate(name := name_of(model))
    if (path / "config.json").is_file():
        return _published(name, fetched(path), {"model": name})
    if files := elmo_files(path):
        arch = read_options(files[0])
        config = Config(
            model=arch.settings(), seq_len=512, objective={"name": "elmo"}, tokenizer=TokenizerSettings(words=True)
        )
        return Saved(name, arch, WordTokenizer.of([]), config, None, {"model": name}, fetched(files[1]))
    if isinstance(model, str) and _HUB_NAME.fullmatch(name) and not Path(path.parts[0]).exists():
        folder = download(name, functools.partial(_read_config, name))
        return _published(name, folder, {"model": name, "revision": folder.name})
    run, checkpoint = find_checkpoint(path, last=last)
    record, step = run.record(), int(checkpoint.name)
    lineage = {
        "run": str(run.path),
        "step": step,
        "objective": record.config.objective["name"],
        "parent": record.parent,
    }
    config = record.config.at(step, record.steps)
    return Saved(name, record.arch, run.tokenizer(), config, record.published, lineage, checkpoint, run, record)


def _published(name: str, folder: Path, lineage: dict[str, Any]) -> Saved:
    published, arch = _read_config(name, folder)
    tokenizer = load_tokenizer(folder)
    if tokenizer.vocabulary.size > arch.vocab_size:
        raise UserError(
            f"{name} has a tokenizer of {tokenizer.vocabulary.size:,} ids, and a table of only {arch.vocab_size:,}."
        )
    section = read_objective(published, arch)
    length = published.get(OWN_KEY, {}).get("seq_len", {"span": 384, "gpt": 1024}.get(section["name"], 512))
    config = Config(model=arch.settings(), seq_len=min(length, arch.max_positions), objective=section)
    config = config.model_copy(
        update={"tokenizer": config.tokenizer.model_copy(update={"vocab_size": tokenizer.vocabulary.size})}
    )
    return Saved(name, arch, tokenizer, config, published, lineage, folder)


def _read_config(name: str, folder: Path) -> tuple[Published, Architecture]:
    try:
        published = dict(json.loads((folder / "config.json").read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{folder / 'config.json'} is not a JSON object ({error}). Fetch or save it again.") from None
    return published, read_config(published, name)
