"""What a network gains for conversations: vectors for turns and roles, and a head that finds a foreign utterance."""

from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from plm_jax.data.turns import ROLES
from plm_jax.models.heads import DiscriminatorHead
from plm_jax.models.transformer import Vectors, members

TURNS = 64  # later ones share the last vector


class Speakers(nn.Module):
    """They start at zero, so that a trained encoder starts as it was."""

    @nn.compact
    def __call__(self, words: Vectors, fields: Mapping[str, Array]) -> Vectors:
        for name, count in ("turns", TURNS), ("roles", ROLES):
            table = nn.Embed(count, words.shape[-1], embedding_init=nn.initializers.zeros, name=name)
            words += table(fields[name].astype(jnp.int32).clip(max=count - 1))
        return words


class ReplDiscHead(nn.Module):
    """An utterance's score is the mean of its tokens'. A conversation's odds are the mean of its utterances' odds."""

    @nn.compact
    def __call__(
        self, x: Vectors, fields: Mapping[str, Array], closes: Bool[Array, "B L"]
    ) -> tuple[Float[Array, "B K"], Float[Array, "B L"]]:
        """The log odds that each conversation had an utterance replaced; and at each token, its utterance's part."""
        segments, turns = fields["segments"], fields["turns"]
        together = (segments[:, :, None] == segments[:, None]) & (turns[:, :, None] == turns[:, None])
        scores = jnp.where(together, DiscriminatorHead(name="scorer")(x)[:, None], 0).sum(-1) / together.sum(-1)
        own = members(segments, fields["starts"].shape[1])
        scores -= jnp.log((own * (own & closes[:, None]).sum(-1, keepdims=True)).sum(1).clip(1))
        return jax.nn.logsumexp(jnp.where(own & closes[:, None], scores[:, None], -1e9), axis=-1), scores
