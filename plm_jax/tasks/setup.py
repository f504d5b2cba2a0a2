"""From a task's config and files to its data set, and to the settings that follow from them."""

import dataclasses
import math
from collections.abc import Container, Sequence
from typing import Any

from plm_jax.data.columns import Needs
from plm_jax.data.dataset import Dataset, Read, check_training_names, hold_out
from plm_jax.data.records import Record, open_tables
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.errors import UserError
from plm_jax.models.architecture import Architecture
from plm_jax.settings import Config, Data, Source
from plm_jax.tasks.task import Section, Task


def read_labelled(kind: type[Task], source: Source, needs: Needs) -> list[Read]:
    tables = open_tables(source, needs)
    return [Read(table, [kind.parse(record, labelled=True) for record in table.records]) for table in tables]


def records_of(files: Sequence[Read]) -> list[Record]:
    if len({read.records[0].text_pair is None for read in files}) > 1:
        names = ", ".join(str(read.table.name) for read in files[:5])
        raise UserError(f"Some of {names} hold pairs and some single texts. Set data.text and data.text_pair.")
    return [record for read in files for record in read.records]


def read_files(kind: type[Task], settings: Any, config: Config) -> tuple[list[Read], list[Read]]:
    """For training and for evaluation. The first file's columns are looked for in the others."""
    data, needs = config.data, kind.needs(settings)
    Dataset.check_keys(data)
    if config.phases or any(source.weight for source in data.train):
        raise UserError("A task takes no phases and no weights on its files. Leave them out.")
    train = []
    for source in data.sources("train"):
        train += (files := read_labelled(kind, source, needs))
        check_training_names([read.table.name for read in files], source.path)
    pair = records_of(train)[0].text_pair is not None
    needs = dataclasses.replace(needs, pair=pair, remembered=train[0].table.columns)
    return train, [read for source in data.sources("eval") for read in read_labelled(kind, source, needs)]


def with_chosen_share[D: Data](data: D, typed: Container[str]) -> D:
    """A held-out share that the user chose has no limit in MB, unless that was chosen too."""
    is_open = "data.held_out" in typed and "data.held_out_mb" not in typed
    return data.model_copy(update={"held_out_mb": 1e6}) if is_open else data


def open_dataset(kind: type[Task], settings: Any, config: Config, tokenizer: Tokenizer) -> Dataset:
    train, evaluation = read_files(kind, settings, config)
    if evaluation:
        return Dataset(tokenizer, records_of(train), records_of(evaluation), train + evaluation)
    return Dataset(tokenizer, *hold_out(records_of(train), config.data, kind.stratum, kind.group), train)


def fitted_settings(
    kind: type[Task], settings: Any, dataset: Dataset, config: Config, arch: Architecture, earlier: Section
) -> Any:
    records = dataset.train if config.data.eval else dataset.train + dataset.held_out
    # Tasks that lay out their own inputs read a conversation as plain text.
    can_speak = kind.reads_speakers and arch.network == "an encoder" and records[0].text_pair is None
    if settings.speakers and not can_speak:
        raise UserError("objective.speakers is for classify and regress, on an encoder and without pairs.")
    if settings.speakers is None and can_speak and any(record.turns for record in records):
        settings = settings.model_copy(update={"speakers": True})
    found = kind.fit(settings, records, earlier if earlier.get("name") == config.objective["name"] else {})
    return settings.model_copy(update={key: value for key, value in found.items() if getattr(settings, key) is None})


def with_defaults(config: Config, given: Container[str], arch: Architecture, epoch: float) -> Config:
    """The length, the rate and the evaluations, where no preset or user gave them. `epoch` counts examples."""
    epoch /= config.batch_size
    if not (config.steps or config.epochs):  # three epochs of a small file are too few updates for a new head
        config = config.model_copy(update={"steps": math.ceil(max(3 * epoch, min(300, 20 * epoch), 100))})
    if "optimizer.lr" not in given:  # 3e-5 at base size, and 1e-4 at half its width
        rate = float(f"{min(1e-3, 3e-5 * (768 / arch.width) ** 1.7):.1g}")
        rate = 2e-3 if config.optimizer.frozen else min(1e-3, 20 * rate) if arch.bilm else rate
        config = config.with_optimizer(lr=rate)
    if "eval.every" not in given:
        steps = config.steps or math.ceil((config.epochs or 0) * epoch)
        times = max(1, min(round(steps / epoch), steps // 50, 10), steps // 2000)
        config = config.model_copy(update={"eval": config.eval.model_copy(update={"every": math.ceil(steps / times)})})
    return config
