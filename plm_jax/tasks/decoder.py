"""A task's vectors from a decoder, as in GPT (Radford et al. 2018), with its language-model loss beside the task's."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array

from plm_jax.hashing import fold
from plm_jax.models.transformer import Encoder, Ids, Picked, Seeds, continues, members, pick, positions_within
from plm_jax.objective import Term, Terms
from plm_jax.objectives.gpt import summed_token_loss


def decoded(
    backbone: Encoder,
    fields: Mapping[str, Array],
    seeds: Seeds | None,
    *,
    per_token: bool,
    symmetric: bool,
    lm_weight: float,
) -> tuple[Array, Terms]:
    """A text's vector is that of its last token. A symmetric pair adds those of both orders."""
    segments, starts = fields["segments"], fields["starts"]
    lengths = members(segments, starts.shape[1]).sum(axis=-1)
    lasts = None if per_token else starts + (lengths - 1).clip(0)
    orders = [fields["ids"], *([other_order(fields["ids"], segments, fields["types"], starts)] if symmetric else [])]
    x, total = jnp.zeros((), backbone.compute.dtype), jnp.zeros(())
    for number, ids in enumerate(orders):
        own = backbone(
            ids, segments, seeds=None if seeds is None else fold(seeds, number), picked=None if lm_weight else lasts
        )
        if lm_weight:  # a mean within each sequence, and then over sequences
            shares = continues(segments) / (pick(lengths, (segments - 1).clip(0)) - 1).clip(1)
            total += summed_token_loss(backbone, own, jnp.roll(ids, -1, axis=1), shares)
        x += pick(own, lasts) if lm_weight and lasts is not None else own
    return x, {"lm": Term(total, len(orders) * (lengths > 0).sum(dtype=jnp.float32), lm_weight)} if lm_weight else {}


def other_order(ids: Ids, segments: Ids, types: Ids, starts: Picked) -> Ids:
    """`start B delimiter A extract` from `start A delimiter B extract`, in which B and what follows have type 1."""
    inside, own = members(segments, starts.shape[1]), (segments - 1).clip(0)
    first, second = (pick((inside & (types == kind)[:, None]).sum(axis=-1), own) - 1 for kind in (0, 1))
    place = positions_within(segments)
    stays = (place == 0) | (place > first + second) | (segments == 0)
    source = jnp.select(
        [stays, place <= second, place == second + 1], [place, place + first, first], place - second - 1
    )
    return pick(ids, jnp.arange(ids.shape[1]) - place + source)
