"""Conversations for pre-training, and their layout as a network's input."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from plm_jax.data.arrays import Arrays, HeldOut, Prepared, Writer
from plm_jax.data.batches import Fields
from plm_jax.data.columns import CONVERSATIONS, Needs
from plm_jax.data.records import Record, open_tables
from plm_jax.data.store import OFFSET
from plm_jax.data.tokenizer import Tokens, Vocabulary
from plm_jax.data.turns import role_numbers
from plm_jax.errors import UserError
from plm_jax.settings import Data

NEEDS = Needs(texts=(CONVERSATIONS, "text"), pair=False, labelled=False)


def checked(record: Record) -> Record:
    if not record.turns:
        raise UserError(
            f"{record.where}: this is no conversation. Give JSON Lines whose `messages` each have a `role` and a "
            "`content`, or Schema-Guided Dialogue files."
        )
    return record


def laid_out(vocabulary: Vocabulary, utterances: Sequence[Tokens], roles: Sequence[int], first_turn: int = 0) -> Fields:
    """`[CLS] u1 [SEP] u2 [SEP] ...`, with each token's turn and role. The opening token has the first turn's."""
    lengths = [len(tokens) + 1 + (index == 0) for index, tokens in enumerate(utterances)]
    parts = [[vocabulary.cls], *(part for tokens in utterances for part in (tokens, [vocabulary.sep]))]
    return {
        "ids": np.concatenate(parts, dtype=np.int32, casting="unsafe"),
        "turns": np.repeat(first_turn + np.arange(len(lengths), dtype=np.int32), lengths),
        "roles": np.repeat(np.array(roles, np.int8), lengths),
    }


def longest_utterance(seq_len: int) -> int:
    """Any two turns then fit into one input."""
    if seq_len < 8:
        raise UserError(f"seq_len={seq_len} has no room for two turns. Raise it.")
    return (seq_len - 3) // 2


class Conversations(Prepared):
    """Each text is an utterance, with its number in `roles`. An example is its first utterance and its end."""

    unit: ClassVar[str] = "conversations"
    keys: ClassVar[tuple[str, ...]] = ("text",)

    @staticmethod
    def write(data: Data, train: Writer, held_out: Writer) -> None:
        chooser = HeldOut(data)
        for key in "eval", "train":
            for table in (table for source in data.sources(key) for table in open_tables(source, NEEDS)):
                for record in (checked(record) for record in table.records if record.text):
                    content = record.text.encode()
                    if (side := chooser.side(content, len(content), is_given=key == "eval")) is not None:
                        own = (train, held_out)[side]
                        own.add("examples", np.array([[own.texts, own.texts + len(record.turns)]], OFFSET))
                        own.add("roles", np.array(role_numbers(record.turns), np.int8))
                        for turn in record.turns:
                            own.add_text(turn.content)

    def summary(self, part: Arrays) -> str:
        return f"{len(part['examples']):,} conversations, {len(part['roles']):,} turns, {len(part['tokens']):,} tokens"
