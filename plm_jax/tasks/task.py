"""What a task is: an objective that reads labelled records, and turns its outputs into predictions and scores."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float

from plm_jax.console import say
from plm_jax.data.batches import Stream
from plm_jax.data.columns import Needs
from plm_jax.data.dataset import same_input
from plm_jax.data.records import Record
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.data.word_tokenizer import WordTokenizer
from plm_jax.hashing import fold, uniform
from plm_jax.models.bilm import BiLm, Mix
from plm_jax.models.dialogue import Speakers
from plm_jax.models.heads import Transform, segment_means
from plm_jax.models.layers import Dense, dropout, gelu
from plm_jax.models.transformer import Encoder, Picked, Seeds, pick
from plm_jax.objective import Batch, Objective, Terms
from plm_jax.objectives.masking import Examples
from plm_jax.settings import Rate, Settings
from plm_jax.tasks.decoder import decoded
from plm_jax.tasks.labels import Labels, are_same
from plm_jax.tasks.pieces import Piece, conversations, texts, training_stream
from plm_jax.transfer import Weights, with_some_words

Prediction = dict[str, Any]
DeviceFields = Mapping[str, Array]
Head = tuple[np.ndarray, np.ndarray]  # kernel and bias
Section = Mapping[str, Any]  # a config's `objective`
Part = tuple[str, str | None, str | None]  # a text; and what was expected and predicted after it
_ACTIVATIONS: dict[str, Any] = {"tanh": jnp.tanh, "relu": jax.nn.relu, "gelu": gelu}


class Comparison(NamedTuple):
    """A prediction beside its record's label, for a report."""

    error: float  # 0 if it is right
    parts: list[Part]
    labels: Sequence[tuple[str, str]] = ()  # expected and predicted, for a confusion matrix


class TaskSettings(Settings):
    lm_weight: pydantic.NonNegativeFloat = 0.5  # of a decoder's language-model loss on the task's inputs
    token_dropout: Rate = 0  # the share of an encoder's tokens that training masks
    speakers: bool | None = None  # `classify` and `regress` only: reads turns and roles; found if unset


class Task(Objective):
    """The heads are those of transformers, so that every task exports. A record without a label has no facts."""

    word_ids: bytes = b""  # if the word table holds only some rows: their ids, as ascending int32

    exported_as: ClassVar[str]  # how the name of transformers' class ends; empty for a task without a head
    per_token: ClassVar[bool] = False  # or an output for each piece
    reads_speakers: ClassVar[bool] = False
    unusable: ClassVar[str] = "no window holds their answer"  # why some records are not trained on

    # Before there is a network.

    @classmethod
    def needs(cls, settings: Any) -> Needs:
        raise NotImplementedError

    @classmethod
    def parse(cls, record: Record, *, labelled: bool) -> Record:
        """Checks a record, and brings it into one form."""
        return record

    @classmethod
    def fit(cls, settings: Any, records: Sequence[Record], earlier: Section) -> dict[str, Any]:
        """Values for the settings that follow from the data. `earlier` are those of a starting model of this task."""
        return {}

    @classmethod
    def stratum(cls, record: Record) -> Any:
        """Held-out records are taken evenly from each."""
        return 0

    @classmethod
    def group(cls, record: Record) -> str:
        """Records of one group are all held out, or none."""
        return same_input(record)

    # On the host.

    def pieces(self, records: Sequence[Record], tokenizer: Tokenizer, seq_len: int) -> list[list[Piece]]:
        encoded = self.encode(records, tokenizer, seq_len)
        if isinstance(tokenizer, WordTokenizer):
            for piece in itertools.chain.from_iterable(encoded):
                piece.fields["spellings"] = tokenizer.spellings(piece.fields["ids"])
        return encoded

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer, seq_len: int) -> list[list[Piece]]:
        inputs = (conversations if getattr(self.settings, "speakers", None) else texts)(records, tokenizer, seq_len)
        targets = self.targets(records) if records[0].label is not None else [None] * len(records)
        return [
            [Piece(fields, {} if target is None else {"targets": target}, truncated)]
            for (fields, truncated), target in zip(inputs, targets, strict=True)
        ]

    def targets(self, records: Sequence[Record]) -> Any:
        """An array with an entry for each record."""
        raise NotImplementedError

    def predict(
        self, records: Sequence[Record], pieces: list[list[Piece]], outputs: list[list[np.ndarray]]
    ) -> list[Prediction]:
        raise NotImplementedError

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> dict[str, float]:
        raise NotImplementedError

    def compare(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Iterator[Comparison]:
        return iter(())

    def figures(
        self, records: Sequence[Record], pieces: list[list[Piece]], outputs: list[list[np.ndarray]]
    ) -> dict[str, float]:
        return self.score(records, self.predict(records, pieces, outputs))

    def rank(self, figures: Mapping[str, float]) -> float | None:
        if (value := figures.get(self.settings.metric)) is None:
            return None
        return -value if self.settings.metric in ("loss", "rmse") else value

    def streams(self, corpus: list[list[Piece]], seq_len: int, batch_size: int, *, train: bool) -> dict[str, Stream]:
        pieces = [piece for own in corpus for piece in own if piece.usable]
        return {"examples": training_stream(pieces, batch_size, self.arch.width)}

    def narrowed(self, encoded: list[list[Piece]]) -> Self:
        """With a word table of only the ids that occur. No gradient would reach the others, yet updating them can
        take a third of a step, and most of the optimizer's memory.
        """
        if self.arch.network != "an encoder":  # a decoder predicts through its whole table, and a biLM has none
            return self
        ids = np.unique(np.concatenate([piece.fields["ids"].ravel() for own in encoded for piece in own]))
        ids = np.union1d(ids, [self.vocabulary.mask]) if self.settings.token_dropout else ids
        arch = dataclasses.replace(self.arch, vocab_size=len(ids))
        return self.clone(arch=arch, word_ids=ids.astype(np.int32).tobytes())

    def inherit(self, weights: Weights, earlier: Section, name: str) -> Weights:
        weights = dict(weights)
        if "classifier/kernel" in weights:
            kernel, bias = weights.pop("classifier/kernel"), weights.pop("classifier/bias")
            if earlier["name"] == name and (head := self.inherited_classifier(kernel, bias, earlier)):
                weights["classifier/kernel"], weights["classifier/bias"] = head
            else:
                say("The starting model's classifier is for another task, other labels or other values, and is left.")
        if self.word_ids:
            weights = with_some_words(weights, np.frombuffer(self.word_ids, np.int32))
        if self._transforms and not self.arch.embedding_width:  # ModernBERT's heads share this part
            shared = (key for key in weights if key.startswith(("token_head/dense", "token_head/norm")))
            weights = {key.replace("token_head", "transform"): weights[key] for key in shared} | weights
        return weights

    def inherited_classifier(self, kernel: np.ndarray, bias: np.ndarray, earlier: Section) -> Head | None:
        """From a model of the same task. It is kept if it has the same labels, in any order."""
        if not hasattr(self.settings, "labels"):
            return kernel, bias
        if not are_same(self.settings.labels, earlier["labels"]):
            return None
        theirs = Labels(earlier["labels"])
        order = [theirs.index(name, "") for name in self.settings.labels]
        return kernel[:, order], bias[order]

    def exported(self, weights: Weights) -> tuple[Weights, dict[str, Any]]:
        """The weights that it uses, and its `objective` settings that must travel with them."""
        used = ("backbone/", "classifier/", "transform/", *["pooler/"] * (not self.per_token))
        return {key: array for key, array in weights.items() if key.startswith(used)}, self.settings.model_dump()

    # On the device.

    @property
    def outputs(self) -> int:
        return 1

    def setup(self) -> None:
        self.backbone: Any = (BiLm if self.arch.bilm else Encoder)(self.arch, self.compute)
        self.mix, self.speakers = Mix(), Speakers()
        self.transform = Transform(self.arch, self.compute)
        self.pooler = Dense(self.arch.width, bias=True)
        self.classifier = Dense(self.outputs, bias=True)

    def __call__(self, batch: Batch, *, train: bool, progress: Array) -> Terms:
        aside: Terms = {}
        return self.terms(self.logits(batch["examples"], train=train, aside=aside), batch["examples"]) | aside

    def logits(
        self, fields: DeviceFields, *, train: bool, aside: Terms | None = None
    ) -> Float[Array, "B L_or_K outputs"]:
        """`aside` gains the terms that need the tokens' vectors."""
        arch, starts = self.arch, fields["starts"]
        seeds = token_seeds(fields) if train else None
        if arch.causal:
            x = self._decoded(fields, seeds, aside)
        elif self.per_token or (self._transforms and arch.mean_pooling):
            x = self.vectors(fields, seeds)
            x = x if self.per_token else segment_means(x, fields["segments"], starts.shape[1])
        else:
            x = self.vectors(fields, seeds, starts)
        if self._transforms:
            x = self.transform(x)
        elif not self.per_token and not arch.causal:
            x = _ACTIVATIONS[arch.pooler_activation](self.pooler(x).astype(jnp.float32))
        seeds = seeds if seeds is None or self.per_token else pick(seeds, starts)
        return self.classifier(dropout(x.astype(jnp.float32), arch.dropout, seeds, "classifier"))

    @property
    def _transforms(self) -> bool:
        return self.arch.style in ("modern", "elmo") and not self.arch.causal

    def vectors(self, fields: DeviceFields, seeds: Seeds | None, picked: Picked | None = None) -> Array:
        if self.arch.bilm:
            x = self.mix(self.backbone(fields["spellings"], fields["segments"], seeds=seeds))
            return x if picked is None else pick(x, picked)
        ids = fields["ids"]
        if seeds is not None and (rate := self.settings.token_dropout):
            is_lost = (uniform(fold(seeds, "tokens")) < rate) & ~jnp.isin(ids, np.array(self.vocabulary.special))
            ids = jnp.where(is_lost, self.vocabulary.mask, ids)
        if self.word_ids:
            ids = jnp.searchsorted(np.frombuffer(self.word_ids, np.int32), ids)
        words = self.speakers(self.backbone.embeddings.words(ids), fields) if "turns" in fields else None
        return self.backbone(
            ids, fields["segments"], types=fields.get("types"), seeds=seeds, picked=picked, words=words
        )

    def _decoded(self, fields: DeviceFields, seeds: Seeds | None, aside: Terms | None) -> Array:
        own = self.settings.model_dump()
        symmetric, weight = (
            bool(own.get("pair") and own.get("symmetric")),
            own.get("lm_weight", 0) * (seeds is not None),
        )
        x, terms = decoded(
            self.backbone, fields, seeds, per_token=self.per_token, symmetric=symmetric, lm_weight=weight
        )
        if aside is not None:
            aside |= terms
        return x

    def terms(self, logits: Array, fields: DeviceFields) -> Terms:
        raise NotImplementedError


def token_seeds(fields: DeviceFields) -> Seeds:
    return Examples.packed(fields["seeds"], fields["segments"]).token_seeds("dropout")


def columns_as_rows(fields: DeviceFields) -> DeviceFields:
    """For pieces that lie `side_by_side`: each row becomes as many as it has columns."""
    columns = fields["ids"].shape[2]
    own = {name: fields[name] for name in ("ids", "types", "spellings") if name in fields} | {
        "segments": fields["segments"][..., None] * fields["used"],
        "seeds": fold(fields["seeds"][..., None], jnp.arange(columns)),
        "starts": fields["starts"][..., None].repeat(columns, axis=-1),
    }
    return {name: jax.lax.collapse(array.swapaxes(1, 2), 0, 2) for name, array in own.items()}


def count_truncated(encoded: list[list[Piece]]) -> int:
    return sum(any(piece.truncated for piece in own) for own in encoded)


def describe(task: Task, encoded: list[list[Piece]], seq_len: int) -> str:
    counts = {
        f"truncated to seq_len={seq_len}": count_truncated(encoded),
        "split into windows": sum(len(own) > 1 for own in encoded) or None,
        f"not learned from, as {task.unusable}": sum(not own[0].usable for own in encoded) or None,
    }
    tokens = sum(len(piece) for own in encoded for piece in own)
    notes = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count is not None)
    return f"{tokens / len(encoded):,.0f} tokens on average; of {len(encoded):,} examples, {notes}"


def softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    """On the host. SciPy's would take half a second to import."""
    return np.exp(logits - np.logaddexp.reduce(logits, axis, np.float64, keepdims=True))


def whole_text(record: Record) -> str:
    return " ‖ ".join(filter(None, (record.text, record.text_pair)))


def with_label(record: Record, label: Any) -> Record:
    return dataclasses.replace(record, label=label)
