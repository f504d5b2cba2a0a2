"""The stretch of a context that answers a question, as in BERT on SQuAD (Devlin et al. 2019).

A long context is read in overlapping windows. Where a window holds no answer, the target is its first token.
"""

import ast
import collections
import dataclasses
import re
import string
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array

from plm_jax.data.cells import as_list, as_text
from plm_jax.data.columns import Needs, plain
from plm_jax.data.records import Record
from plm_jax.data.segment import UNSPACED
from plm_jax.data.tokenizer import Tokenizer, Tokens
from plm_jax.errors import UserError
from plm_jax.models.transformer import members
from plm_jax.objective import Term, Terms, register
from plm_jax.settings import Settings
from plm_jax.tasks.pieces import Piece, framed, room
from plm_jax.tasks.task import Comparison, DeviceFields, Prediction, Section, Task, TaskSettings, softmax, with_label

_PAIRS = ("text textpair", "question context", "question passage", "question paragraph", "question text", "问题 文章")
_LONGEST_QUESTION = 64
_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}\u3000-\u303f\uff01-\uff0f\uff1a-\uff1f]")


class SpanSettings(TaskSettings):
    overlap: pydantic.NonNegativeInt = 128  # tokens that neighbouring windows share, at most half a window
    longest_answer: pydantic.PositiveInt | None = None  # in tokens; found if unset, and then at least 30
    unanswerable: bool | None = None  # whether the answer may be empty; found if unset
    metric: Literal["f1", "exact_match", "loss"] = "f1"  # chooses the best checkpoint


@dataclasses.dataclass(frozen=True)
class _Window:
    first: int  # the place of the context's first token in the piece
    ranges: np.ndarray  # each of its tokens' characters


@register("span")
class Span(Task):
    Settings: ClassVar[type[Settings]] = SpanSettings
    exported_as: ClassVar[str] = "ForQuestionAnswering"
    per_token: ClassVar[bool] = True

    @classmethod
    def needs(cls, settings: Any) -> Needs:
        columns = ("answers answer answertext label 答案",)
        return Needs(columns, ("question query",), _PAIRS, pair=True, with_label="answerstart start startchar")

    @classmethod
    def parse(cls, record: Record, *, labelled: bool) -> Record:
        """The label becomes SQuAD's list of answers."""
        if not labelled:
            return record
        try:
            return with_label(
                record, [answer for answer in _answers(record.label, record.text_pair, record.where) if answer["text"]]
            )
        except (KeyError, ValueError, TypeError, SyntaxError):
            raise UserError(
                f"{record.where}: {str(record.label)[:40]} is no answer. Give its text, or text and answer_start."
            ) from None

    @classmethod
    def fit(cls, settings: Any, records: Sequence[Record], earlier: Section) -> dict[str, Any]:
        lengths = [len(_words(answer["text"])) for record in records for answer in record.label]
        if not lengths:
            raise UserError(f"{records[0].where.file} has no answer at all. Name the right column with data.label.")
        longest = max(30, round(1.5 * np.percentile(lengths, 99)))
        return {"unanswerable": not all(record.label for record in records), "longest_answer": longest}

    @classmethod
    def group(cls, record: Record) -> str:
        return " ".join(record.text_pair.casefold().split())

    @property
    def outputs(self) -> int:
        return 2

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer, seq_len: int) -> list[list[Piece]]:
        distinct = list({record.text_pair: None for record in records})
        contexts = dict(zip(distinct, tokenizer.encode_with_offsets(distinct), strict=True))
        questions = tokenizer.encode_texts([record.text for record in records])
        vocabulary, free = self.vocabulary, room(self.vocabulary, seq_len, pair=True)

        def windows(record: Record, whole_question: Tokens) -> Iterator[Piece]:
            question, (ids, ranges) = whole_question[: min(_LONGEST_QUESTION, free // 2)], contexts[record.text_pair]
            size, first = free - len(question), len(question) + 1 + vocabulary.pair_separators
            overlap, answer = min(self.settings.overlap, size // 2), _answer_tokens(record, ranges)
            starts = range(0, max(1, len(ids) - overlap), size - overlap)
            holding = [start for start in starts if answer and start <= answer[0] and answer[1] < start + size]
            usable = bool(holding) or not record.label
            for start in starts:
                fields = framed(vocabulary, question, own := ids[start : start + size])
                fields["allowed"] = np.zeros(len(fields["ids"]), bool)
                fields["allowed"][0] = fields["allowed"][first : first + len(own)] = True
                target = np.array(
                    np.subtract(answer, start - first) if answer and start in holding else (0, 0), np.int32
                )
                facts = {} if record.label is None else {"targets": target, "usable": np.bool_(usable)}
                note = _Window(first, ranges[start : start + size])
                yield Piece(fields, facts, len(question) < len(whole_question), usable, note)

        return [list(windows(*each)) for each in zip(records, questions, strict=True)]

    def terms(self, logits: Array, fields: DeviceFields) -> Terms:
        own = members(fields["segments"], fields["starts"].shape[1]) & fields["allowed"][:, None]
        totals = jax.nn.logsumexp(jnp.where(own[..., None], logits[:, None], -1e9), axis=2)
        chosen = jnp.take_along_axis(logits, fields["starts"][..., None] + fields["targets"], axis=1)
        return {"span": Term.over((totals - chosen).mean(axis=-1), fields["usable"])}

    def predict(
        self, records: Sequence[Record], pieces: list[list[Piece]], outputs: list[list[np.ndarray]]
    ) -> list[Prediction]:
        longest, predictions = self.settings.longest_answer or 30, []
        for record, windows, logits in zip(records, pieces, outputs, strict=True):
            context, found = record.text_pair, list(zip(windows, logits, strict=True))
            strength, score, start, end = max(_best_span(context, *each, longest) for each in found)
            window, own = min(found, key=lambda each: each[1][0].sum())
            if strength == -np.inf or (self.settings.unanswerable and own[0].sum() > strength):
                none = round(float(_probabilities(window, own)[0].prod()), 6)
                predictions.append({"answer": "", "start": None, "end": None, "score": none})
                continue
            answer = context[start:end].strip()
            start = context.index(answer, start)
            predictions.append({"answer": answer, "start": start, "end": start + len(answer), "score": round(score, 6)})
        return predictions

    def compare(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Iterator[Comparison]:
        for record, prediction in zip(records, predictions, strict=True):
            error = (1 - self.score([record], [prediction])["f1"]) * (1 + prediction["score"])
            expected = record.label[0]["text"] if record.label else ""
            yield Comparison(error, [(record.text, expected, prediction["answer"]), (record.text_pair, None, None)])

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> dict[str, float]:
        """SQuAD's two measures. In scripts without spaces each character counts as a word."""
        exact, f1 = [], []
        for record, prediction in zip(records, predictions, strict=True):
            found = _words(prediction["answer"])
            golds = list(filter(None, (_words(answer["text"]) for answer in record.label))) or [[]]
            exact.append(found in golds)
            f1.append(max(_overlap(gold, found) for gold in golds))
        figures = {"exact_match": float(np.mean(exact)), "f1": float(np.mean(f1))}
        answerable = np.array([bool(record.label) for record in records])
        if answerable.any() and not answerable.all():
            figures["answerable_f1"] = float(np.mean(f1, where=answerable))
            figures["unanswerable_f1"] = float(np.mean(f1, where=~answerable))
        return figures


def _answers(value: Any, context: str, where: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, str) and value not in context:
        if re.match(r"""\s*\[?\s*\{\s*['"]""", value):  # a cell that pandas wrote
            value = ast.literal_eval(re.sub(r"array\((\[.*?\]),?\s*(dtype=\w+)?\)", r"\1", value.strip(), flags=re.S))
        elif (listed := as_list(value)) is not None:
            value = listed
    if isinstance(value, dict):
        parts = {re.sub(".*(start|end).*", r"\1", plain(name)): own for name, own in value.items()}
        starts, end = parts.pop("start", 0), parts.pop("end", None)
        texts = parts.get("text", next(iter(parts.values()))) if parts else context[int(starts) : int(end or 0)]
        for number, answer in enumerate(_answers(texts, context, where)):
            start = [*(as_list(starts) or [starts]), *[0] * number][number]
            yield answer | {"answer_start": int(float(as_text(start, where) or 0))}
    elif not isinstance(value, str) and (listed := as_list(value)) is not None:
        yield from (answer for each in listed for answer in _answers(each, context, where))
    else:
        yield {"text": as_text(value, where).strip(), "answer_start": 0}


def _answer_tokens(record: Record, ranges: np.ndarray) -> tuple[int, int] | None:
    """The first and last token of the first answer that the context holds. Files often give its place wrongly."""
    for answer in record.label or ():
        text = answer["text"]
        if places := [match.start() for match in re.finditer(f"(?={re.escape(text)})", record.text_pair)]:
            start = min(places, key=lambda place: abs(place - answer["answer_start"]))
            if len(inside := np.flatnonzero((ranges[:, 1] > start) & (ranges[:, 0] < start + len(text)))):
                return int(inside[0]), int(inside[-1])
    return None


def _probabilities(window: Piece, logits: np.ndarray) -> np.ndarray:
    return softmax(np.where(window.fields["allowed"][:, None], logits, -np.inf), axis=0)


def _best_span(context: str, window: Piece, logits: np.ndarray, longest: int) -> tuple[float, float, int, int]:
    """Its two logits' sum, by which windows are compared; its probability; and its characters."""
    first, ranges = window.note.first, window.note.ranges
    if not len(ranges):
        return -np.inf, 0, 0, 0
    is_text = np.array([bool(context[start:end].strip()) for start, end in ranges.tolist()])
    starts, ends = np.where(is_text[:, None], logits[first : first + len(ranges)], -np.inf).T
    ends = np.lib.stride_tricks.sliding_window_view(np.append(ends, [-np.inf] * (longest - 1)), longest)
    start, length = divmod(int((sums := starts[:, None] + ends).argmax()), longest)
    probabilities = _probabilities(window, logits)
    score = probabilities[first + start, 0] * probabilities[first + start + length, 1]
    return float(sums.max()), float(score), int(ranges[start, 0]), int(ranges[start + length, 1])


def _words(text: str) -> list[str]:
    bare = re.sub(r"\b(a|an|the)\b", " ", _PUNCTUATION.sub("", text.lower()))
    return re.sub(f"([{UNSPACED}])", r" \1 ", bare).split()


def _overlap(gold: list[str], found: list[str]) -> float:
    shared = (collections.Counter(gold) & collections.Counter(found)).total()
    return 2 * shared / (len(gold) + len(found)) if gold or found else 1.0
