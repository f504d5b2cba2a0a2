"""A trained model, ready to use."""

import contextlib
import dataclasses
import functools
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax.errors import ScopeCollectionNotFound, ScopeParamNotFoundError
from flax.traverse_util import unflatten_dict

from plm_jax import hardware, hosts
from plm_jax.bucket import locate
from plm_jax.config import flatten, nest
from plm_jax.console import say
from plm_jax.data.batches import Batches
from plm_jax.data.columns import Needs
from plm_jax.data.dataset import HELD_OUT
from plm_jax.data.fields import by_name, read_fields
from plm_jax.data.formats import as_mapping
from plm_jax.data.graph import DESCRIBED, TRIPLE, Graph
from plm_jax.data.material import Material
from plm_jax.data.records import Record, in_memory, open_tables
from plm_jax.data.tables import numbered
from plm_jax.errors import UserError
from plm_jax.evaluate import Evaluator
from plm_jax.export import export
from plm_jax.fill import fill_masks
from plm_jax.generate import Decoding, generate
from plm_jax.inference import Inference, TaskEvaluator
from plm_jax.kernels import choose_compute
from plm_jax.links import Links
from plm_jax.machine import this_machine
from plm_jax.memory import Footprint
from plm_jax.models.transformer import Compute
from plm_jax.objective import Objective, resolve
from plm_jax.objectives.dialogue import Dialogue
from plm_jax.objectives.kepler import Kepler
from plm_jax.saved import open_saved
from plm_jax.settings import Config, Data, Reading, Settings, Source, parse
from plm_jax.sharding import make_mesh, put_weight
from plm_jax.tasks.coherence import Coherence
from plm_jax.tasks.embed import Embed, EmbedSettings, EmbedWords
from plm_jax.tasks.labels import are_same
from plm_jax.tasks.setup import read_labelled, records_of
from plm_jax.tasks.task import Prediction, Task, describe

_USE_KEYS = ("seq_len", "hardware.", *(f"data.{name}" for name in (*Reading.model_fields, "entities", "captions")))
_USE_KEYS += tuple(
    f"objective.{name}"
    for name in ("name", "labels", "unanswerable", "longest_answer", "overlap", "scores", "pooling", "candidates")
)

_FILES_LISTED = 10

FileName = str | os.PathLike[str]
Input = FileName | Iterable[Any]  # a file; or texts, pairs of texts, lists of words, mappings, or a data frame


class Model:
    def __init__(self, model: FileName, overrides: Mapping[str, Any]) -> None:
        given = dict(flatten(overrides))
        use = parse(Config, nest(given))
        if fixed := [key for key in given if not key.startswith(_USE_KEYS)]:
            raise UserError(f"{fixed[0]} was fixed by training. Only {', '.join(_USE_KEYS)} can be set here.")
        hardware.cache_compiled_programs()
        self._saved = open_saved(model)
        self.tokenizer, self._folder = self._saved.tokenizer, self._saved.run.path if self._saved.run else None
        own = {name: getattr(use, name) for name in {"data", "hardware", "phases", *use.model_fields_set}}
        if "objective" in own:
            own["objective"] = _changed(self._saved.config.objective, use.objective, self._saved.name)
        self.config = self._saved.config.model_copy(update=own)
        self._saved.arch.check_length(self.config.seq_len)
        resolve(self.config.objective)[0].reads.check_keys(self.config.data, ("entities", "captions"))
        self._machine = this_machine()
        fsdp = Footprint(self._saved.arch, Compute(), self._machine, self.config.hardware).fsdp
        self._mesh, self._chose_length = make_mesh(fsdp), "seq_len" in given
        self._inferences: dict[Any, Inference] = {}  # each holds compiled programs

    @functools.cached_property
    def params(self) -> Any:
        with jax.ensure_compile_time_eval():  # the first use may be inside a user's `jit`
            weights = self._saved.weights(self._mesh)
            return unflatten_dict({name: put_weight(array, self._mesh) for name, array in weights.items()}, sep="/")

    def objective(self, compute: Compute | None = None) -> Objective:
        """The Flax module that `params` belong to."""
        kind, settings = resolve(self.config.objective)
        kind.check(self._saved.arch, self.tokenizer.vocabulary)
        return kind(settings, self._saved.arch, self.tokenizer.vocabulary, compute or Compute())

    def export(self, folder: FileName) -> None:
        """Writes a folder that transformers' Auto classes load. Of several hosts, the first does."""
        with hosts.together():
            hosts.on_lead(lambda: export(self._saved, self.objective(), self.config.seq_len, locate(folder)))

    def fill_mask(self, text: str, top: int = 5) -> list[list[dict[str, Any]]]:
        """For each [MASK] in the text, the likeliest tokens as `token`, `id` and `score` (its probability)."""
        if not hasattr(objective := self.objective(), "token_logits"):
            raise UserError(f"{self._saved.name} was not trained to fill masks.")
        with self._needing_heads():
            return fill_masks(objective, self.params, self._mesh, self.tokenizer, text, top)

    def generate(self, prompt: str, **decoding: Any) -> str:
        """The prompt and its continuation: greedy, unless `temperature`, `top_k` or `top_p` is given.

        `tokens` is the most to add, and `seed` decides the samples.
        """
        objective = self.objective(Compute(self.config.hardware.dtype("float32")))
        if not hasattr(objective, "next_logits"):
            raise UserError(
                f"{self._saved.name} does not continue texts. That takes a pre-trained decoder, such as gpt2."
            )
        return generate(objective, self.params, self._mesh, self.tokenizer, prompt, parse(Decoding, decoding))

    def evaluate(self, text: Input | None = None) -> dict[str, float]:
        """The loss and metrics on a file, folder, glob or `tfds:name`, or else on what the run held out."""
        with self._needing_heads():
            if isinstance(objective := self.objective(), Task):
                return self._evaluate_task(objective, text)
            figures = self._terms(objective, held_out := self._held_out(objective, text))
            return figures | (self._links(objective, held_out).figures() if isinstance(held_out, Graph) else {})

    def predict(self, records: Input) -> list[Prediction]:
        """A prediction for each record, in order."""
        return list(self.predict_each(records))

    def predict_each(self, records: Input) -> Iterator[Prediction]:
        """The same, as they are made. A file is checked to its end first, and is never whole in memory."""
        if isinstance(task := self.objective(), Kepler):
            return self._completed(task, records)
        if isinstance(task, Dialogue):
            task = Coherence(Settings(), task.arch, task.vocabulary, Compute())
        if not isinstance(task, Task):
            name = self._saved.name
            raise UserError(f"{name} has learned no task. Fine-tune it first: plm train classify init={name} ...")
        inference = self._inference(task, self.config)
        return (_shown(*each) for each in self._results(inference, records, self._needs(task, labelled=False)))

    def embed(self, records: Input, *, pooling: str | None = None, normalize: bool | None = None) -> Any:
        """A float32 vector for each record: as a sentence-transformers model says, and otherwise its tokens' mean.

        With `pooling="words"`, a list of arrays that have a vector for each word.
        """
        vectors = list(self.embed_each(records, pooling=pooling, normalize=normalize))
        if pooling == "words":
            return vectors
        return np.array(vectors, np.float32).reshape(len(vectors), self._saved.arch.width)

    def embed_each(self, records: Input, *, pooling: str | None = None, normalize: bool | None = None) -> Iterator[Any]:
        saved, config = self._saved, self.config
        theirs, length = ({}, None) if pooling else saved.pooling()
        if length and not self._chose_length:
            config = config.model_copy(update={"seq_len": min(length, saved.arch.max_positions)})
        chosen = {key: value for key, value in (("pooling", pooling), ("normalize", normalize)) if value is not None}
        if pooling == "cls" and saved.arch.network != "an encoder":
            raise UserError(
                f"The first token of {saved.arch.network} does not stand for its text. Choose mean or words."
            )
        kind = EmbedWords if pooling == "words" else Embed
        task = kind(parse(EmbedSettings, theirs | chosen), saved.arch, self.tokenizer.vocabulary, Compute())
        needs = self._needs(task, labelled=False)
        if pooling == "words" or self.config.objective["name"] != "classify" or "text_pair" in needs.remembered:
            needs = dataclasses.replace(needs, remembered={})
        return (result["vector"] for _, result in self._results(self._inference(task, config), records, needs))

    def _inference(self, task: Task, config: Config) -> Inference:
        if (key := (task.settings, config.seq_len)) not in self._inferences:
            self._inferences[key] = Inference(task, self.tokenizer, config, self._mesh)
        return self._inferences[key]

    def _needs(self, task: Task, *, labelled: bool) -> Needs:
        remembered = self._saved.record.columns if self._saved.record else {}
        return dataclasses.replace(task.needs(task.settings), labelled=labelled, remembered=remembered)

    def _source(self, file: FileName) -> Source:
        if isinstance(file, str) and not re.search(r"[/\\:*]|\.\w", file) and not os.path.exists(file):  # noqa: PTH110
            raise UserError(f"{file[:60]!r}: no such file. From Python, give texts as a list.")
        return parse(Data, self.config.data.model_dump() | {"eval": os.fspath(file)}, "data.").sources("eval")[0]

    def _results(self, inference: Inference, given: Input, needs: Needs) -> Iterator[tuple[Record, Prediction]]:
        checked, total = functools.partial(inference.task.parse, labelled=False), 0
        if isinstance(given, str | os.PathLike):
            for number, table in enumerate(open_tables(source := self._source(given), needs)):
                total += (count := sum(1 for _ in map(checked, table.records)))
                if number < _FILES_LISTED:
                    say(f"{table.name}: {count:,} records as {table.kind}, {table.describe_columns()}")
            records: Iterable[Record] = (record for table in open_tables(source, needs) for record in table.records)
        else:
            records, total = in_memory(given, self.config.data, needs), operator.length_hint(given)

        def results() -> Iterator[tuple[Record, Prediction]]:
            with self._needing_heads():
                yield from inference.predict(self.params, map(checked, records), total)

        return results()

    def _evaluate_task(self, task: Task, given: Input | None) -> dict[str, float]:
        needs, run = self._needs(task, labelled=True), self._saved.run
        if given is None:
            if not run or not (run.path / HELD_OUT).exists():
                raise UserError(f"{self._saved.name} has no held-out examples. Name a file to evaluate on.")
            own = dataclasses.replace(needs, remembered={})
            records = records_of(read_labelled(type(task), Source(path=str(run.path / HELD_OUT)), own))
        elif isinstance(given, str | os.PathLike):
            records = records_of(read_labelled(type(task), self._source(given), needs))
        else:
            records = [task.parse(record, labelled=True) for record in in_memory(given, self.config.data, needs)]
        if not records:
            raise UserError("There are no records to evaluate on.")
        evaluator = TaskEvaluator(self._inference(task, self.config), records)
        say(describe(task, evaluator.encoded, self.config.seq_len))
        return evaluator(self.params)

    def _held_out(self, objective: Objective, file: Input | None) -> Material:
        saved, is_file = self._saved, isinstance(file, str | os.PathLike)
        data = parse(Data, self.config.data.model_dump() | {"eval": os.fspath(file) if is_file else None}, "data.")  # type: ignore[arg-type]
        objective.reads.check_keys(data)
        found = None
        if is_file or file is None:
            found = objective.reads.to_evaluate(self._folder, data, self.tokenizer)
        if not (found and found.held_out_parts()):
            raise UserError(f"{saved.name} has no held-out text there. Name a file to evaluate on.")
        return found

    def _terms(self, objective: Objective, held_out: Material) -> dict[str, float]:
        config, size = self.config, self.config.batch_size
        compute = choose_compute(config, objective.arch, self._machine, train=False)
        tokens = Batches(objective.streams(held_out, config.seq_len, size, train=False), 0).row_tokens(config.seq_len)
        rows = Footprint(objective.bulk, compute, self._machine, config.hardware).micro_batch(tokens, size)
        return Evaluator(self.objective(compute), held_out, config, hardware.split(rows, size), self._mesh)(self.params)

    def _links(self, objective: Objective, graph: Graph) -> Links:
        embed = Embed(
            EmbedSettings(pooling=objective.settings.pooling), objective.arch, objective.vocabulary, Compute()
        )
        return Links(graph, objective.settings, self._inference(embed, self.config), self.params, self.config.seq_len)

    def _completed(self, objective: Kepler, queries: Input) -> Iterator[Prediction]:
        graph = Graph.to_evaluate(self._folder, self.config.data, self.tokenizer)
        roles = *TRIPLE, DESCRIBED[1]
        if isinstance(queries, str | os.PathLike):
            rows = read_fields(self._source(queries), roles, least=2)
        else:
            rows = by_name(numbered(map(as_mapping, queries), "the input"), roles, least=2)
        return self._links(objective, graph).complete(rows)

    @contextlib.contextmanager
    def _needing_heads(self) -> Iterator[None]:
        try:
            yield
        except (ScopeParamNotFoundError, ScopeCollectionNotFound) as error:
            head = str(error).split('"/')[1].split('"')[0].split("/")[0]
            raise UserError(
                f"{self._saved.name} has no {head}. Train one first, with init={self._saved.name}."
            ) from None


def _changed(saved: dict[str, Any], asked: dict[str, Any], model: str) -> dict[str, Any]:
    if asked.get("name", saved["name"]) != saved["name"]:
        if issubclass(kind := resolve(asked)[0], Task) and kind.exported_as:
            raise UserError(f"{model} has not learned {asked['name']}. Fine-tune it first, with init={model}.")
        return asked
    labels = getattr(resolve(section := saved | asked)[1], "labels", None) or ()
    if len(labels) != len(own := saved.get("labels") or ()):
        raise UserError(f"objective.labels renames the model's labels, so it needs {len(own)}, for {', '.join(own)}.")
    return section | {"labels": own} if own and are_same(labels, own) else section  # another order renames nothing


def _shown(record: Record, prediction: Prediction) -> Prediction:
    """With the record's id and texts, by which a reader finds it again. A context would only repeat itself."""
    own = {role: value for role, value in record.values().items() if role != "choices"}
    if "answer" in prediction:
        own["question"], _ = own.pop("text"), own.pop("text_pair")
    return {role: value for role, value in own.items() if role != "text" or isinstance(value, str)} | prediction
