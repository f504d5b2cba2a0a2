"""A self-training job: for each seed a teacher, retrieval, pseudo-labels and a student; and then the verdict.

Each model is an ordinary run, and each other stage leaves one file. What is there is not made again.
"""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

from plm_jax import hardware, hosts, run
from plm_jax.bucket import locate
from plm_jax.config import Request, flatten
from plm_jax.console import say
from plm_jax.data.dataset import write_rows
from plm_jax.data.records import Record
from plm_jax.errors import UserError
from plm_jax.files import read_record, write_bytes, write_record
from plm_jax.folder import SELF_TRAINING, RunFolder
from plm_jax.metrics import held_out_figures
from plm_jax.origin import differences, experiment_of, settle
from plm_jax.predict import Model
from plm_jax.saved import open_saved
from plm_jax.seeds import folder_names, require_same_command
from plm_jax.selftrain import verdict
from plm_jax.selftrain.building import open_bank
from plm_jax.selftrain.encoder import OWN_RECORDS
from plm_jax.selftrain.labelled import Labelled, read_task
from plm_jax.selftrain.labelling import Labeller
from plm_jax.selftrain.settings import SelfTraining
from plm_jax.settings import Config, Data

VERDICT = "verdict.txt"
_VALIDATION, _QUOTAS = "validation.jsonl", "quotas.json"


def self_train(request: Request) -> Path:
    config = request.config
    if not isinstance(config, SelfTraining) or not config.data.bank:
        raise UserError("Say where the unlabelled text is: data.bank=FILE, FOLDER or 'GLOB'.")
    if not (config.init and config.data.train):
        raise UserError("Say which model to fine-tune and on what, with init=MODEL and data.train=FILE.")
    require_same_command(config)
    hardware.cache_compiled_programs()
    out = locate(config.out)
    with RunFolder(out).claimed(SELF_TRAINING):
        teacher, student = _teacher(request), _student(request, config)
        section = settle(teacher, None)[0].objective
        settle(student, None)
        labelled = read_task(request, config, section)
        names, plan = folder_names(config, out), _plan(request, config, labelled)
        _refuse_another(out, plan)
        bank, encoder = open_bank(config)
        say(f"Bank          {len(bank):,} sentences, after {bank.facts['duplicates']:,} duplicates, in {bank.folder}")
        _refuse_another(out, plan := plan | {"the bank": bank.facts["digest"]})
        if not hosts.on_lead(lambda: _has_pseudo_labels(out)):
            hosts.on_lead(lambda: write_record(out / SELF_TRAINING, {"plan": plan}))
        _write_rows_once(out / _VALIDATION, map(Record.values, labelled.validation))

        seeds: dict[str, Any] = {}
        for seed, name in names.items():
            say(f"Seed {seed}, {len(seeds) + 1} of {config.seeds}")
            labeller = Labeller(
                config, labelled, labelled.drawn(config.data.per_class, seed), seed % 2**32, bank, encoder
            )
            seeds[name] = _Trial(config, out / name, labeller).figures(teacher, student)
        summary = verdict.summarize(seeds, labelled.section["metric"])
        words = verdict.in_words(summary, seeds, {"validation": len(labelled.validation), "test": len(labelled.test)})
        hosts.on_lead(lambda: write_bytes(out / VERDICT, f"{words}\n".encode()))
        hosts.on_lead(lambda: write_record(out / SELF_TRAINING, summary | {"seeds": seeds, "plan": plan}))
    return out


@dataclasses.dataclass(frozen=True)
class _Trial:
    """All stages under one seed."""

    config: SelfTraining
    folder: Path
    labeller: Labeller

    def figures(self, teacher: Request, student: Request) -> dict[str, Any]:
        """A run that was deleted is made again."""
        path = self.folder / "figures.json"
        figures = _record_once(path, self._run, teacher, student)
        if hosts.on_lead(lambda: all((self.folder / name).exists() for name in figures if name in verdict.MODELS)):
            return figures
        hosts.on_lead(path.unlink)
        return self.figures(teacher, student)

    def _run(self, teacher: Request, student: Request) -> dict[str, Any]:
        settings, labeller = self.config.student, self.labeller
        real, pseudo = self.folder / "labelled.jsonl", self.folder / "pseudo-labels.jsonl"
        _write_rows_once(real, map(Record.values, labeller.train))
        figures = {"teacher": self._fit("teacher", teacher, [real])}
        counts = _record_once(self.folder / _QUOTAS, self._pseudo_label, pseudo)
        if settings.init or settings.layers:
            length = {"steps": teacher.config.steps, "epochs": teacher.config.epochs}
            figures["baseline"] = self._fit("baseline", _changed(student, length), [real])

        files = [pseudo]
        if share := settings.real_share:
            times = max(1, round(share / (1 - share) * sum(counts["found"].values()) / len(labeller.train)))
            files.append(self.folder / "repeated.jsonl")
            _write_rows_once(files[-1], map(Record.values, labeller.train * times))
        figures["student"] = self._fit("student", student, files, soft_labels=settings.labels == "soft")
        return figures | {"pseudo_labels": counts}

    def _fit(self, name: str, request: Request, files: list[Path], **objective: Any) -> dict[str, Any]:
        say(f"Seed {self.labeller.seed}: the {name}")
        labelled, data = self.labeller.labelled, {"train": files, "eval": self.folder.parent / _VALIDATION}
        own = {"out": str(self.folder / name), "seed": self.labeller.seed, "objective": labelled.section | objective}
        folder = RunFolder(run.train(_changed(request, own | {"data": Data.model_validate(data)}), labelled.columns))
        validation, test = held_out_figures(folder.path, folder.step_in_use()), {}
        if labelled.test:
            model = Model(folder.path, {"hardware": self.config.hardware.model_dump()} | OWN_RECORDS)
            test = model.evaluate(map(Record.values, labelled.test))
        jax.clear_caches()  # no later run has these shapes
        return {"parameters": folder.record().arch.parameters, "validation": validation, "test": test}

    def _pseudo_label(self, path: Path) -> dict[str, Any]:
        candidates = self.labeller.retrieve()
        lines = "".join(f"{text}\n" for text in candidates.values())
        hosts.on_lead(lambda: write_bytes(self.folder / "retrieved.txt", lines.encode()))
        rows, selection = self.labeller.label(str(self.folder / "teacher"), candidates)
        hosts.on_lead(lambda: write_rows(path, rows))
        return {"found": selection.found, "quotas": selection.quotas}


def _changed(request: Request, changes: dict[str, Any], *typed: str) -> Request:
    origins = {**request.origins, **dict.fromkeys(typed, "")}
    return Request(request.config.model_copy(update=changes), request.typed | {*typed}, origins)


def _teacher(request: Request) -> Request:
    plain = {name: getattr(request.config, name) for name in Config.model_fields} | {"data": Data(), "seeds": 1}
    return Request(Config(**plain), frozenset(k for k in request.typed if not k.startswith("data.")), request.origins)


def _student(request: Request, config: SelfTraining) -> Request:
    """It starts again from pre-trained weights, and never from the teacher."""
    own, student = config.student, _teacher(request)
    layers = own.layers or (None if own.init else config.keep_layers)
    changes = {"init": own.init or config.init, "keep_layers": layers, "steps": None, "epochs": own.epochs}
    student = _changed(student, changes)
    if own.lr:
        student = _changed(student, {"optimizer": config.optimizer.model_copy(update={"lr": own.lr})}, "optimizer.lr")
    return student


def _plan(request: Request, config: SelfTraining, labelled: Labelled) -> dict[str, Any]:
    """All that decides a seed's results. Files count by their content."""
    settings = {key: value for key, value in experiment_of(config).items() if not key.startswith(("seed", "bank."))}
    settings |= {"steps": config.steps, "epochs": config.epochs, "data.per_class": config.data.per_class}
    derived = {"optimizer.lr": config.optimizer.lr, "eval.every": config.eval.every}
    settings |= {key: value if key in request.origins else None for key, value in derived.items()}
    starts = {"init": config.init, "student.init": config.student.init}
    settings |= {f"{key}'s step": open_saved(name).step for key, name in starts.items() if name}
    return settings | dict(flatten({"data": labelled.identity()}))


def _has_pseudo_labels(out: Path) -> bool:
    return any(out.glob(f"seed-*/{_QUOTAS}"))


def _refuse_another(out: Path, plan: dict[str, Any]) -> None:
    """What the teacher does not depend on is free until it has been used."""

    def fixed() -> dict[str, Any]:
        saved = read_record(path)["plan"] if (path := out / SELF_TRAINING).exists() else {}
        free = () if _has_pseudo_labels(out) else ("select.", "student.", "the bank")
        return {key: value for key, value in saved.items() if key in plan and not key.startswith(free)}

    if lines := differences(hosts.on_lead(fixed), plan):
        raise UserError(f"{out} holds a different experiment:\n{lines}\nChoose another out=.")


def _write_rows_once(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    hosts.on_lead(lambda: None if path.exists() else write_rows(path, rows))


def _record_once(path: Path, make: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    if not hosts.on_lead(path.exists):
        record = make(*arguments)
        hosts.on_lead(lambda: write_record(path, record))
    return hosts.on_lead(lambda: read_record(path))
