"""Masked tokens plus ReplDisc on conversations, probably as in DialogueBERT (Zhang et al. 2021, arXiv 2109.10480).

Half of the time one utterance is replaced by one from another conversation of the batch, and the model says whether
that happened. docs/dialogue.md lists what the sources leave open.
"""

import functools
from typing import ClassVar, Literal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pydantic
from jaxtyping import Array

from plm_jax.data.arrays import Arrays
from plm_jax.data.batches import Fields, Picks, Stream
from plm_jax.data.conversations import Conversations, laid_out, longest_utterance
from plm_jax.data.material import Material
from plm_jax.data.packing import Example, Layout
from plm_jax.errors import UserError
from plm_jax.hashing import fold, uniform
from plm_jax.models.dialogue import ReplDiscHead, Speakers
from plm_jax.models.transformer import Ids, pick
from plm_jax.objective import Batch, Term, Terms, register
from plm_jax.objectives.masking import Examples
from plm_jax.objectives.tokens import MaskedTokens, MaskSettings
from plm_jax.settings import Settings, Share

_OFFERS = 32  # utterances among which a replacement is found


class DialogueSettings(MaskSettings):
    replace_rate: Share = 0.5  # the share of conversations with a replaced utterance
    donors: Literal["same-length", "any"] = "same-length"  # the utterances that may replace one
    locate_weight: pydantic.NonNegativeFloat = 0  # of the loss on which utterance it is


@register("dialogue")
class Dialogue(MaskedTokens):
    Settings: ClassVar[type[Settings]] = DialogueSettings
    reads: ClassVar[type[Material]] = Conversations
    held_out_keeps: ClassVar[tuple[str, ...]] = ("donors",)

    def setup(self) -> None:
        super().setup()
        self.speakers, self.repldisc_head = Speakers(), ReplDiscHead()

    @nn.nowrap
    def streams(self, corpus: Conversations, seq_len: int, batch_size: int, *, train: bool) -> dict[str, Stream]:
        part = corpus.part(train=train)
        count, longest = len(part["examples"]), longest_utterance(seq_len)
        if train and min(count, batch_size) < 2:
            raise UserError("A replacement comes from another conversation of the batch, so a batch needs two or more.")

        def draw(picks: Picks) -> list[Example]:
            # Held-out batches follow the machine, so there all conversations give.
            pool = np.unique(picks.example) if train else np.arange(count)
            chosen = zip(picks.example.tolist(), picks.seeds, strict=True)
            return [self._example(part, own, pool, seed[None], seq_len, longest, train) for own, seed in chosen]

        tokens = {"ids": np.int32(self.vocabulary.pad), "turns": np.int32(0), "roles": np.int8(0), "foreign": np.False_}
        most = int(min(seq_len // 4, 1 + 2 * seq_len * count // (len(part["tokens"]) + len(part["roles"]))))
        layout = Layout(seq_len, most, tokens, {"replaced": bool, "judged": bool})
        return {"conversations": self.packed(corpus.tokenizer, draw, layout, count, batch_size, train=train)}

    @nn.nowrap
    def _example(
        self, part: Arrays, own: int, pool: np.ndarray, seed: np.ndarray, seq_len: int, longest: int, train: bool
    ) -> Example:
        """All but the replacement itself is the same for both labels, so that no cut gives the answer away."""
        settings, dice = self.settings_for(train=train), fold(seed, "dialogue", np.arange(3 + 2 * _OFFERS))
        texts = np.arange(*part["examples"][own])
        lengths = part.lengths(texts).clip(max=longest) + 1
        start = int(dice[0]) % (1 + int((np.cumsum(lengths[::-1]) >= seq_len).sum()))
        end = start + int(np.cumsum(lengths[start:]).searchsorted(seq_len))
        slot = start + int(dice[1]) % (end - start)

        donor = self._donor(part, texts[slot], pool[pool != own], dice[3:], longest) if end - start > 1 else None
        replaced = donor is not None and uniform(dice[2]) < settings.replace_rate
        if donor is not None:
            length = min(len(part.tokens(donor)), longest) + 1
            while lengths[start:end].sum() + max(0, length - lengths[slot]) >= seq_len:
                start, end = (start + 1, end) if slot - start >= end - slot else (start, end - 1)
        roles = part["roles"][texts[start:end]].tolist()
        if replaced:
            texts[slot], lengths[slot] = donor, length

        def read() -> Fields:
            fields = laid_out(self.vocabulary, [part.tokens(text)[:longest] for text in texts[start:end]], roles, start)
            return fields | {"foreign": (fields["turns"] == slot) & replaced}

        facts = {"seeds": seed[0], "replaced": replaced, "judged": donor is not None}
        return Example(1 + int(lengths[start:end].sum()), read, facts)

    @nn.nowrap
    def _donor(self, part: Arrays, old: int, others: np.ndarray, dice: np.ndarray, longest: int) -> int | None:
        """An utterance that differs from the old one. Of the same length, it cannot be told by counting tokens."""
        if not len(others):
            return None
        firsts, ends = part["examples"][others[dice[:_OFFERS] % len(others)]].T
        offers = firsts + dice[_OFFERS:] % (ends - firsts)
        if self.settings.donors == "same-length":
            offers = offers[np.abs(part.lengths(offers) - len(part.tokens(old))).argsort(kind="stable")]
        is_old = functools.partial(np.array_equal, part.tokens(old)[:longest])
        return next((offer for offer in offers.tolist() if not is_old(part.tokens(offer)[:longest])), None)

    def __call__(self, batch: Batch, *, train: bool, progress: Array) -> Terms:
        fields = batch["conversations"]
        examples = Examples.packed(fields["seeds"], fields["segments"])
        masked, closes = self.mask(fields, examples, train=train), fields["ids"] == self.vocabulary.sep

        def encode(ids: Ids) -> Array:
            seeds = examples.token_seeds("dropout") if train else None
            words = self.speakers(self.backbone.embeddings.words(ids), fields)
            return self.backbone(ids, fields["segments"], seeds=seeds, words=words)

        vectors = encode(masked.ids)
        # Held-out conversations are judged without masks, as predictions are.
        odds, parts = self.repldisc_head(vectors if train else encode(fields["ids"]), fields, closes)
        replaced, judged = fields["replaced"], fields["judged"]
        losses = optax.sigmoid_binary_cross_entropy(odds, replaced.astype(jnp.float32))
        terms = self.token_terms(pick(vectors, masked.picked), masked, train=train) | {
            "repldisc": Term.over(losses, judged),
            "repldisc_accuracy": Term.over((odds > 0) == replaced, judged, weight=0),
        }
        if train and self.settings.locate_weight:  # the cross-entropy of the replaced turn among its conversation's
            total = jnp.where(replaced, odds, 0).sum() - jnp.where(closes & fields["foreign"], parts, 0).sum()
            terms["locate"] = Term(total, replaced.sum(dtype=jnp.float32), self.settings.locate_weight)
        return terms
