"""Masked language modelling as in RoBERTa (Liu et al. 2019, arXiv 1907.11692).

The loss is the cross-entropy of the chosen tokens, averaged over all of them in the global batch. Departures from the
reference: special tokens are never chosen, and the documents of a row do not attend to each other.
"""

from typing import ClassVar, Literal

import flax.linen as nn
import pydantic
from jaxtyping import Array

from plm_jax.data.batches import Fields, Picks, RowStream, Stream
from plm_jax.data.corpus import Corpus
from plm_jax.data.rows import Cut, Rows
from plm_jax.hashing import fold
from plm_jax.objective import Batch, Terms, register
from plm_jax.objectives.masking import Examples
from plm_jax.objectives.tokens import MaskedTokens, MaskSettings
from plm_jax.settings import Settings


class RobertaSettings(MaskSettings):
    masks: Literal["dynamic", "static"] = "dynamic"  # new in each epoch, or from a fixed set
    static_copies: pydantic.PositiveInt = 10  # the masks of a row in that set
    rows: Cut = "full-sentences"  # where rows end


@register("mlm")
class Roberta(MaskedTokens):
    Settings: ClassVar[type[Settings]] = RobertaSettings

    @nn.nowrap
    def streams(self, corpus: Corpus, seq_len: int, batch_size: int, *, train: bool) -> dict[str, Stream]:
        settings = self.settings_for(train=train)
        rows = Rows(corpus, seq_len, settings.rows, train=train, words=settings.whole_word)

        def build(picks: Picks) -> Fields:
            copy = picks.epoch % settings.static_copies if settings.masks == "static" else picks.epoch
            return rows.build(picks) | {"seeds": picks.seeds, "mask_seeds": fold(picks.identity, "masks", copy)}

        return {"text": RowStream(batch_size=batch_size, mix=rows.mix, build=build)}

    def __call__(self, batch: Batch, *, train: bool, progress: Array) -> Terms:
        text = batch["text"]
        length = text["ids"].shape[1]
        masked = self.mask(text, Examples.rows(text["mask_seeds"], length), train=train)
        seeds = Examples.rows(text["seeds"], length).token_seeds("dropout") if train else None
        vectors = self.backbone(masked.ids, text["segments"], seeds=seeds, picked=masked.picked)
        return self.token_terms(vectors, masked, train=train)
