"""What the model makes of held-out examples, kept in the run folder at each evaluation."""

import collections
import dataclasses
import heapq
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.sharding import Mesh

from plm_jax import hosts
from plm_jax.checkpoint import saved_score
from plm_jax.console import optional
from plm_jax.data.corpus import Corpus
from plm_jax.data.dataset import Dataset
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.experiment import Experiment
from plm_jax.files import write_record
from plm_jax.fill import token_scores
from plm_jax.folder import SAMPLES, RunFolder
from plm_jax.generate import Decoding, continuation
from plm_jax.inference import TaskEvaluator
from plm_jax.loop import Phase
from plm_jax.objective import Objective
from plm_jax.tasks.task import Part

_PASSAGES, _PASSAGE_TOKENS, _MASK_EVERY = 4, 62, 7
_ERRORS, _LABELS, _PARTS, _CHARACTERS = 20, 20, 150, 600


def with_samples(experiment: Experiment, phases: list[Phase], mesh: Mesh, folder: RunFolder) -> list[Phase]:
    """For a task they are those of the best evaluation, which is the checkpoint in use."""
    step = folder.best_step()
    best = saved_score(folder.checkpoints / str(step)) if step else None

    def sampling(phase: Phase) -> Phase:
        def evaluate(params: Any) -> dict[str, float]:
            nonlocal best
            figures = phase.evaluate(params)
            score = experiment.objective.rank(figures)
            if math.isfinite(figures.get("loss", math.nan)) and (score is None or best is None or score >= best):
                best = score
                with optional("The report's samples"):
                    if isinstance(phase.evaluate, TaskEvaluator):
                        samples = _errors(phase.evaluate)
                    else:
                        samples = {"passages": list(_passages(experiment, params, mesh))}
                    if hosts.is_lead():
                        write_record(folder.path / SAMPLES, samples)
            return figures

        return dataclasses.replace(phase, evaluate=evaluate)

    return list(map(sampling, phases)) if isinstance(experiment.corpus, Corpus | Dataset) else phases


def _errors(evaluator: TaskEvaluator) -> dict[str, Any]:
    compared = list(evaluator.comparisons())
    worst = heapq.nlargest(_ERRORS, (each for each in compared if each[1].error), key=lambda each: each[1].error)
    errors = [{"where": str(record.where), "parts": _shortened(own.parts)} for record, own in worst]
    pairs = collections.Counter(pair for _, own in compared for pair in own.labels)
    return {"errors": errors} | ({"confusion": _confusion(pairs)} if pairs else {})


def _shortened(parts: list[Part]) -> list[list[str | None]]:
    def short(text: str | None) -> str | None:
        return text if text is None or len(text) <= _CHARACTERS else text[:_CHARACTERS] + "…"

    return [list(map(short, part)) for part in parts[:_PARTS]]


def _confusion(pairs: collections.Counter[tuple[str, str]]) -> dict[str, Any]:
    """Of many labels, the rare ones are merged into a last row and column."""
    sizes: collections.Counter[str] = collections.Counter()
    for (expected, predicted), count in pairs.items():
        sizes.update({predicted: 0} | {expected: count})
    labels = sorted(label for label, _ in sizes.most_common(_LABELS))
    places, merged = {label: place for place, label in enumerate(labels)}, len(sizes) - len(labels)
    counts = np.zeros((len(labels) + bool(merged),) * 2, int)
    for (expected, predicted), count in pairs.items():
        counts[places.get(expected, -1), places.get(predicted, -1)] += count
    right = sum(pairs[label, label] for label in sizes)
    return {"labels": labels, "merged": merged, "counts": counts.tolist(), "right": right}


def _passages(experiment: Experiment, params: Any, mesh: Mesh) -> Iterator[dict[str, list[Part]]]:
    """From the starts of a few documents."""
    objective, corpus = experiment.objective, experiment.corpus
    assert isinstance(corpus, Corpus)
    shard, length = corpus.held_out[0], min(_PASSAGE_TOKENS, experiment.config.seq_len - 2)
    way = _filled if hasattr(objective, "token_logits") else _continued if hasattr(objective, "next_logits") else None
    for document in np.unique(np.linspace(0, shard.record["documents"] - 1, _PASSAGES, dtype=int)).tolist():
        start, end = shard.sliced("documents")[document : document + 2]
        ids = shard.sliced("tokens")[start : min(end, start + length)].tolist()
        if way and len(ids) >= _MASK_EVERY:
            yield {"parts": list(way(objective, params, mesh, corpus.tokenizer, ids))}


def _filled(objective: Objective, params: Any, mesh: Mesh, tokenizer: Tokenizer, ids: list[int]) -> Iterator[Part]:
    vocabulary, places = tokenizer.vocabulary, np.arange(_MASK_EVERY // 2, len(ids), _MASK_EVERY)
    shown = np.array([vocabulary.cls, *ids, vocabulary.sep], np.int32)
    shown[places + 1] = vocabulary.mask
    guesses = token_scores(objective, params, mesh, shown, places + 1).argmax(axis=1).tolist()
    for after, place, guess in zip([-1, *places], places, guesses, strict=False):
        expected, predicted = (tokenizer.decode([index]).strip() for index in (ids[place], guess))
        is_lookalike = expected == predicted and guess != ids[place]  # as are the bytes of a character
        yield tokenizer.decode(ids[after + 1 : place]), expected, predicted + f" (id {guess})" * is_lookalike
    yield tokenizer.decode(ids[places[-1] + 1 :]), None, None


def _continued(objective: Objective, params: Any, mesh: Mesh, tokenizer: Tokenizer, ids: list[int]) -> Iterator[Part]:
    prompt, rest = ids[: len(ids) // 2], ids[len(ids) // 2 :]
    written = continuation(objective, params, mesh, np.array(prompt), len(ids), Decoding())
    yield tokenizer.decode(prompt), tokenizer.decode(rest), tokenizer.decode(written)
