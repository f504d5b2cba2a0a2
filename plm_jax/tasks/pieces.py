"""Records as network inputs, and those as packed training batches."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from plm_jax.data.batches import Fields, Mix, Picks
from plm_jax.data.conversations import laid_out
from plm_jax.data.packing import Example, Layout, PackedStream, pack
from plm_jax.data.records import Record
from plm_jax.data.tokenizer import Tokenizer, Tokens, Vocabulary
from plm_jax.data.turns import Turn, role_numbers
from plm_jax.errors import UserError
from plm_jax.hashing import fold, root

_STRATA = 16
_TRIAL_EXAMPLES = 1024


@dataclasses.dataclass(frozen=True, slots=True)
class Piece:
    """One input of the network. A record is one piece, or a long one several."""

    fields: Fields  # `ids`, and other arrays with an entry for each token
    facts: dict[str, Any]  # NumPy values, such as its label
    truncated: bool = False
    usable: bool = True  # for training
    note: Any = None  # for turning its outputs into a prediction

    def __len__(self) -> int:
        return len(self.fields["ids"])

    def example(self, seed: int = 0) -> Example:
        return Example(len(self), lambda: self.fields, self.facts | {"seeds": seed})


def room(vocabulary: Vocabulary, seq_len: int, *, pair: bool) -> int:
    """For the tokens of the text."""
    if (free := seq_len - 2 - pair * vocabulary.pair_separators) < 2:
        raise UserError(f"seq_len={seq_len} has no room for a pair of texts. Raise it.")
    return free


def framed(vocabulary: Vocabulary, first: Tokens, second: Tokens | None = None) -> Fields:
    """`[CLS] first [SEP]`, and then `second [SEP]` with token type 1."""
    rest = [] if second is None else [vocabulary.sep] * (vocabulary.pair_separators - 1) + second.tolist()
    between = [] if second is None else [vocabulary.delimiter or vocabulary.sep]
    ids = np.array([vocabulary.cls, *first.tolist(), *between, *rest, vocabulary.sep], "i4")
    return {"ids": ids, "types": (np.arange(len(ids)) > len(first) + 1).astype(np.int8)}


def fitted(vocabulary: Vocabulary, seq_len: int, first: Tokens, second: Tokens | None) -> tuple[Fields, bool]:
    """Framed, and whether tokens were dropped. They go from the end of the longer text, as in transformers."""
    free = room(vocabulary, seq_len, pair=second is not None)
    if second is None:
        return framed(vocabulary, first[:free]), len(first) > free
    shorter = min(len(first), len(second), free // 2)
    keep = free - shorter if len(first) > len(second) else shorter
    return framed(vocabulary, first[:keep], second[: free - min(keep, len(first))]), len(first) + len(second) > free


def texts(records: Sequence[Record], tokenizer: Tokenizer, seq_len: int) -> Iterator[tuple[Fields, bool]]:
    firsts = tokenizer.encode_texts([record.text for record in records])
    seconds = iter(tokenizer.encode_texts([each.text_pair for each in records if each.text_pair is not None]))
    for record, first in zip(records, firsts, strict=True):
        yield fitted(tokenizer.vocabulary, seq_len, first, None if record.text_pair is None else next(seconds))


def conversations(records: Sequence[Record], tokenizer: Tokenizer, seq_len: int) -> Iterator[tuple[Fields, bool]]:
    """A plain text is a user's one turn. Like a text, a long conversation loses its end."""
    turns = [record.turns or (Turn("user", record.text),) for record in records]
    encoded = iter(tokenizer.encode_texts([turn.content for own in turns for turn in own]))
    for own in turns:
        whole = laid_out(tokenizer.vocabulary, [next(encoded) for _ in own], role_numbers(own))
        fields = {name: array[:seq_len] for name, array in whole.items()}
        fields["ids"][-1] = tokenizer.vocabulary.sep
        yield fields, len(whole["ids"]) > seq_len


def side_by_side(inputs: Sequence[tuple[Fields, bool]], columns: int, facts: dict[str, Any]) -> Piece:
    """Results of `fitted` along a last axis, so that packing never parts them."""
    shape = max(len(fields["ids"]) for fields, _ in inputs), columns
    fields: Fields = {
        "ids": np.zeros(shape, np.int32),
        "types": np.zeros(shape, np.int8),
        "used": np.zeros(shape, bool),
    }
    for column, (own, _) in enumerate(inputs):
        for name, values in (own | {"used": True}).items():
            fields[name][: len(own["ids"]), column] = values
    return Piece(fields, facts, any(truncated for _, truncated in inputs))


def layout_like(piece: Piece, seq_len: int, per_row: int) -> Layout:
    tokens = {name: np.zeros(array.shape[1:], array.dtype) for name, array in piece.fields.items()}
    facts = {name: np.dtype((fact.dtype, fact.shape)) for name, fact in piece.facts.items()}
    return Layout(seq_len, per_row, tokens, facts | {"seeds": np.dtype(np.uint32)})


def training_stream(
    pieces: Sequence[Piece], batch_size: int, width: int, shape: tuple[int, int] | None = None
) -> PackedStream:
    """Each batch takes equal shares of short and long pieces, so all have about as many tokens, and fill one shape."""
    lengths = np.array([len(piece) for piece in pieces])
    strata = np.array_split(np.argsort(lengths, kind="stable"), max(1, min(_STRATA, batch_size, len(pieces) // 64)))
    sizes = list(map(len, strata))

    def draw(picks: Picks) -> list[Example]:
        chosen = zip(picks.source.tolist(), picks.example.tolist(), picks.seeds.tolist(), strict=True)
        return [pieces[strata[stratum][index]].example(seed) for stratum, index, seed in chosen]

    shape = shape or _cheapest_rows([lengths[stratum] for stratum in strata], batch_size, width)
    layout = layout_like(pieces[0], *shape)
    return PackedStream(batch_size=batch_size, mix=Mix(sizes, sizes, len(pieces)), draw=draw, layout=layout)


def _cheapest_rows(strata: list[np.ndarray], batch_size: int, width: int) -> tuple[int, int]:
    """A row's length and its most examples. Long rows pack more tightly, and cost more attention."""
    dice = fold(root(0), np.arange(max(1, _TRIAL_EXAMPLES // batch_size) * batch_size)).tolist()
    drawn = [int((own := strata[place % len(strata)])[die % len(own)]) for place, die in enumerate(dice)]
    batches = list(itertools.batched(drawn, batch_size))
    shortest = math.ceil(strata[-1][-1] / 8) * 8
    shapes = [(length, math.ceil(2 * length / np.mean(drawn))) for length in range(shortest, shortest + 136, 8)]
    return min(shapes, key=lambda shape: max(len(pack(b, *shape)) for b in batches) * shape[0] * (2 * width + shape[0]))
