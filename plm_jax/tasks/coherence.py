"""How well a conversation's utterances belong together, as a model trained with ReplDisc sees it."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from plm_jax.data import conversations
from plm_jax.data.columns import Needs
from plm_jax.data.records import Record
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.data.turns import role_numbers
from plm_jax.errors import UserError
from plm_jax.models.dialogue import ReplDiscHead
from plm_jax.models.transformer import pick
from plm_jax.objective import Terms
from plm_jax.settings import Settings
from plm_jax.tasks.pieces import Piece
from plm_jax.tasks.task import DeviceFields, Prediction, Task


class Coherence(Task):
    """Nothing trains it; it is a task so as to run like one. A long conversation is as coherent as its worst window."""

    Settings: ClassVar[type[Settings]] = Settings
    per_token: ClassVar[bool] = True

    @classmethod
    def needs(cls, settings: Any) -> Needs:
        return conversations.NEEDS

    @classmethod
    def parse(cls, record: Record, *, labelled: bool) -> Record:
        if len(conversations.checked(record).turns) < 2:
            raise UserError(f"{record.where}: one turn has nothing to cohere with. Remove this conversation.")
        return record

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer, seq_len: int) -> list[list[Piece]]:
        longest = conversations.longest_utterance(seq_len)
        encoded = iter(tokenizer.encode_texts([turn.content for record in records for turn in record.turns]))

        def windows(record: Record) -> Iterator[Piece]:
            whole, roles = [next(encoded) for _ in record.turns], role_numbers(record.turns)
            utterances = [tokens[:longest] for tokens in whole]
            lengths, start, end = np.array([len(tokens) + 1 for tokens in utterances]), 0, 0
            while end < len(lengths):
                end = start + int(np.cumsum(lengths[start : start + seq_len]).searchsorted(seq_len))
                fields = conversations.laid_out(self.vocabulary, utterances[start:end], roles[start:end], start)
                yield Piece(fields, {}, max(map(len, whole[start:end])) > longest)
                start = max(start + 1, (start + end) // 2)

        return [list(windows(record)) for record in records]

    def setup(self) -> None:
        super().setup()
        self.repldisc_head = ReplDiscHead()

    def logits(self, fields: DeviceFields, *, train: bool, aside: Terms | None = None) -> Float[Array, "B L 2"]:
        odds, parts = self.repldisc_head(self.vectors(fields, None), fields, fields["ids"] == self.vocabulary.sep)
        return jnp.stack([pick(odds, (fields["segments"] - 1).clip(0)), parts], axis=-1)

    def predict(
        self, records: Sequence[Record], pieces: list[list[Piece]], outputs: list[list[np.ndarray]]
    ) -> list[Prediction]:
        def judged(record: Record, windows: list[Piece], found: list[np.ndarray]) -> Prediction:
            piece, output = max(zip(windows, found, strict=True), key=lambda window: window[1][0, 0])
            turn = record.turns[piece.fields["turns"][output[:, 1].argmax()]]
            return {"coherence": round(float(np.exp(-np.logaddexp(0, output[0, 0]))), 6), "least_fitting": turn.content}

        return list(map(judged, records, pieces, outputs))
