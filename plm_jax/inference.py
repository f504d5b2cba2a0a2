"""A task's network over any records. They are packed by length, and the results come back in the input's order."""

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from plm_jax import hardware, heap, hosts
from plm_jax.console import progress, say
from plm_jax.data.batches import prefetched
from plm_jax.data.records import Record
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.models.transformer import Compute
from plm_jax.objective import Terms, summarize
from plm_jax.settings import Config
from plm_jax.sharding import Peers, on_each_device, put_batch
from plm_jax.step import micro_batch
from plm_jax.tasks.pieces import Piece, layout_like
from plm_jax.tasks.task import Comparison, Prediction, Task, count_truncated

_CHUNK = 4096  # records that are in memory at once
_PREDICTIONS = 512  # that are, for a report: each may have a score for thousands of classes
_SHORT = 64, 128  # tokens; a few long texts must not make every row long
_WORTH_A_PROGRAM = 30_000  # tokens of short texts


class Inference:
    """It runs in float32 unless told otherwise: in bfloat16 a text's place in its row would show in the third digit."""

    def __init__(self, task: Task, tokenizer: Tokenizer, config: Config, mesh: Mesh) -> None:
        self.task = task = task.clone(compute=Compute(config.hardware.dtype("float32")))
        self._tokenizer, self._config, self.mesh = tokenizer, config, mesh

        def forward(params: Any, batch: Any, peers: Peers) -> Any:
            fields = micro_batch(batch)["examples"]
            with jax.default_matmul_precision("highest" if task.compute.dtype == "float32" else None):
                logits: Any = task.apply({"params": peers.whole(params)}, fields, train=False, method="logits")
            terms = task.terms(logits, fields) if "targets" in fields else {}
            return peers.all_rows((fields["numbers"], fields["starts"], logits)), peers.sum(terms)

        self._forward = hardware.jit(functools.partial(on_each_device, forward, mesh))

    def encode(self, records: Sequence[Record]) -> list[list[Piece]]:
        return self.task.pieces(records, self._tokenizer, self._config.seq_len)

    def predict(self, params: Any, records: Iterable[Record], total: int) -> Iterator[tuple[Record, Prediction]]:
        done = truncated = 0
        with progress("Predicting", total) as advance:
            for chunk in itertools.batched(records, _CHUNK):
                encoded = self.encode(chunk)
                outputs, _ = self.run(params, encoded, lambda share: advance(done + int(share * len(chunk)), ""))  # noqa: B023
                yield from zip(chunk, self.task.predict(chunk, encoded, outputs), strict=True)
                truncated += count_truncated(encoded)
                done += len(chunk)
        if truncated:
            say(f"{truncated:,} of {done:,} records were truncated to seq_len={self._config.seq_len}.")

    def run(
        self, params: Any, encoded: list[list[Piece]], report: Callable[[float], None]
    ) -> tuple[list[list[np.ndarray]], Terms]:
        """Each piece's outputs, and the sums of the terms. `report` is told the share that is done."""
        pieces = [piece for own in encoded for piece in own]
        limits: list[int] = []
        for limit in _SHORT:
            if sum(n for n in map(len, pieces) if max(limits, default=0) < n <= limit) > _WORTH_A_PROGRAM:
                limits.append(limit)
        groups = collections.defaultdict(list)
        for index, piece in enumerate(pieces):
            groups[bisect.bisect_left(limits, len(piece))].append(index)
        outputs: dict[int, np.ndarray] = {}
        sums: Terms = {}
        for indices in groups.values():
            for found, terms in self._batches(params, [pieces[index] for index in indices]):
                outputs |= {indices[index]: output for index, output in found.items()}
                sums = optax.tree.add(sums, terms) if sums else terms
                report(len(outputs) / len(pieces))
        numbers = itertools.count()
        return [[outputs[next(numbers)] for _ in own] for own in encoded], sums

    def _batches(self, params: Any, pieces: list[Piece]) -> Iterator[tuple[dict[int, np.ndarray], Terms]]:
        """Sizes are rounded up, so that few shapes are ever compiled."""
        length = 64 * math.ceil(max(map(len, pieces)) / 64)
        layout, examples = layout_like(pieces[0], length, length // 8), [piece.example() for piece in pieces]
        plan = layout.plan(examples)
        rows = hardware.inference_rows(self._config, layout.row_tokens, len(plan))

        own_rows = rows // hosts.count()

        def start(first: int) -> Any:
            first += hosts.index() * own_rows
            fields = layout.fill(examples, plan[first : first + own_rows], own_rows)
            fields["numbers"] = first + np.arange(own_rows, dtype=np.int32)  # a mesh may order its hosts otherwise
            batch = put_batch({"examples": {name: array[None] for name, array in fields.items()}}, self.mesh)
            return self._forward(params, batch)

        for result in prefetched(start, range(0, len(plan), rows), ahead=1):
            (numbers, starts, logits), terms = jax.device_get(result)
            heap.release_gaps()
            found = {}
            for row, number in enumerate(numbers.tolist()):
                for slot, index in enumerate(plan[number] if number < len(plan) else ()):
                    tokens = slice(starts[row, slot], starts[row, slot] + len(pieces[index]))
                    found[index] = np.array(logits[row, tokens if self.task.per_token else slot])
            yield found, jax.tree.map(np.float64, terms)


class TaskEvaluator:
    """The loss and the task's metrics. Every record counts once."""

    def __init__(self, inference: Inference, records: Sequence[Record]) -> None:
        self._inference, self._records = inference, records
        self.encoded = inference.encode(records) if records else []
        self._outputs: list[list[np.ndarray]] = []

    def __call__(self, params: Any) -> dict[str, float]:
        if not self._records:
            return {}
        task = self._inference.task
        with progress("Evaluating", 1000) as advance:
            outputs, terms = self._inference.run(params, self.encoded, lambda share: advance(int(share * 1000), ""))
        if not math.isfinite(loss := summarize(terms)["loss"]):
            return {"loss": loss}
        self._outputs = outputs
        return {"loss": loss} | task.figures(self._records, self.encoded, outputs)

    def comparisons(self) -> Iterator[tuple[Record, Comparison]]:
        """Of the last evaluation."""
        task = self._inference.task
        for start in range(0, len(self._records), _PREDICTIONS):
            records = self._records[own := slice(start, start + _PREDICTIONS)]
            predictions = task.predict(records, self.encoded[own], self._outputs[own])
            yield from zip(records, task.compare(records, predictions), strict=False)
