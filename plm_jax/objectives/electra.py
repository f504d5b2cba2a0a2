"""ELECTRA (Clark et al. 2020, arXiv 2003.10555): a generator fills masks, and a discriminator finds what it changed.

The loss is the generator's cross-entropy on the masked tokens, plus 50 times the discriminator's on all tokens. The two
share their embeddings, and sampling lets no gradient through. docs/methods.md lists the departures.
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pydantic
from jaxtyping import Array, Float

from plm_jax.hashing import fold, uniform
from plm_jax.models.architecture import Architecture
from plm_jax.models.heads import DiscriminatorHead, TokenHead
from plm_jax.models.softmax import sample
from plm_jax.models.transformer import Encoder, Ids, Picked, Seeds, pick
from plm_jax.objective import Batch, Term, Terms, register
from plm_jax.objectives.masking import Examples, Masked, put
from plm_jax.objectives.roberta import Roberta, RobertaSettings
from plm_jax.objectives.tokens import masked_terms, token_head_weights
from plm_jax.settings import Config, Settings, Share
from plm_jax.transfer import Weights, renamed

_SHAPE = "layers", "width", "heads", "mlp_width"


class ElectraSettings(RobertaSettings):
    mask_share: Share = 0.85  # the share of the chosen tokens that is masked
    random_share: Share = 0  # the share that is replaced at random; the rest stay
    discriminator_weight: pydantic.PositiveFloat = 50  # of its loss
    generator_share: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.25  # of the discriminator's width
    generator: str | None = None  # with `init`: a model to start it from
    # the generator's layers, width, heads and MLP width, in place of its share
    generator_shape: (
        tuple[pydantic.PositiveInt, pydantic.PositiveInt, pydantic.PositiveInt, pydantic.PositiveInt] | None
    ) = None


@register("electra")
class Electra(Roberta):
    Settings: ClassVar[type[Settings]] = ElectraSettings
    held_out_keeps: ClassVar[tuple[str, ...]] = ("discriminator_weight",)
    muon_scale: ClassVar[float | None] = 4  # at 1 the discriminator is slow to start, and at 12 it can collapse
    companion_key: ClassVar[str | None] = "generator"

    @classmethod
    def from_scratch(cls, config: Config) -> dict[str, Any]:
        return {"model.style": "electra"} if config.model.style == "classic" else {}

    @classmethod
    def inherited(cls, earlier: Mapping[str, Any], companion: Architecture | None) -> dict[str, Any]:
        if companion:
            return {"generator_shape": [getattr(companion, name) for name in _SHAPE]}
        return {key: earlier[key] for key in ("generator_share", "generator_shape") if key in earlier}

    @nn.nowrap
    def inherit(self, weights: Weights, earlier: Mapping[str, Any], name: str) -> Weights:
        """A generator that other runs only carried along is taken if it has the shape that is asked for."""
        own, kernel = self.generator_arch, weights.get("generator/transformer/layer_0/mlp/up/kernel")
        if earlier["name"] == name or kernel is None or kernel.shape == (own.width, own.mlp_width):
            return weights
        return {key: array for key, array in weights.items() if not key.startswith("generator")}

    @nn.nowrap
    def adopt(self, companion: Weights) -> Weights:
        """Its embeddings are left: in a published pair they equal the discriminator's."""
        layers = {name: array for name, array in companion.items() if not name.startswith("backbone/embeddings/")}
        return renamed(layers, {"backbone": "generator", "token_head": "generator_head"})

    @property
    def generator_arch(self) -> Architecture:
        arch = self.arch
        width = max(2, 2 * round(arch.width * self.settings.generator_share / 2))
        heads = next(heads for heads in range(max(1, width // 64), 0, -1) if width % (2 * heads) == 0)
        shape = self.settings.generator_shape or (arch.layers, width, heads, arch.mlp_width * width // arch.width)
        table = arch.table_width if arch.table_width != shape[1] else None
        sizes: dict[str, Any] = dict(zip(_SHAPE, shape, strict=True))
        return dataclasses.replace(arch, **sizes, embedding_width=table)

    @nn.nowrap
    def networks(self, weights: Weights) -> dict[str, tuple[Architecture, Weights]]:
        embeddings = {name: array for name, array in weights.items() if name.startswith("backbone/embeddings/")}
        generator = renamed(weights, {"generator": "backbone", "generator_head": "token_head"})
        own = {"": (self.arch, renamed(weights, {name: name for name in ("backbone", "discriminator_head")}))}
        return own | ({"generator": (self.generator_arch, embeddings | generator)} if generator else {})

    @nn.nowrap
    def parameters(self) -> int:
        arch, generator = self.arch, self.generator_arch
        shared = dataclasses.replace(arch, layers=0, width=arch.table_width, embedding_width=None).parameters
        heads = token_head_weights(generator) + (1 + 2 * arch.bias) * arch.table_width + arch.vocab_size
        heads += (arch.width + 1) ** 2 - arch.vocab_size * arch.table_width
        return arch.parameters + generator.parameters - shared + heads

    @nn.nowrap
    def flops(self, row_tokens: int) -> float:
        heads = self.settings.mask_rate * token_head_weights(self.generator_arch) + self.arch.width**2
        return self.arch.flops(row_tokens) + self.generator_arch.flops(row_tokens) + 6 * heads

    def setup(self) -> None:
        self.backbone, self.discriminator_head = Encoder(self.arch, self.compute), DiscriminatorHead()
        self.generator = Encoder(self.generator_arch, self.compute)
        self.generator_head = TokenHead(self.generator_arch, self.compute)

    def token_logits(
        self, ids: Ids, segments: Ids, picked: Picked, types: Ids | None = None, seeds: Seeds | None = None
    ) -> Float[Array, "B K V"]:
        shared = self.backbone.embeddings
        vectors = self.generator(ids, segments, types=types, seeds=seeds, picked=picked, embeddings=shared)
        return self.generator_head(vectors, shared.words.embedding).logits()

    def replace(self, ids: Ids, masked: Masked, logits: Array, examples: Examples) -> Ids:
        """The original text, with a sample at each chosen place. A special token or a spare row is never drawn."""
        vocabulary = self.vocabulary
        allowed = np.isin(np.arange(logits.shape[-1]), np.setdiff1d(np.arange(vocabulary.size), vocabulary.special))
        dice = uniform(fold(pick(examples.token_seeds("sample"), masked.picked)[..., None], jnp.arange(2)))
        drawn = sample(jnp.where(allowed, jax.lax.stop_gradient(logits), -jnp.inf), dice)
        return put(ids, masked.picked, masked.used, drawn)

    def __call__(self, batch: Batch, *, train: bool, progress: Array) -> Terms:
        text = batch["text"]
        ids, segments, real = text["ids"], text["segments"], text["segments"] > 0
        examples = Examples.rows(text["seeds"], ids.shape[1])
        seeds = {name: examples.token_seeds(name) if train else None for name in ("generator", "dropout")}

        masked = self.mask(text, Examples.rows(text["mask_seeds"], ids.shape[1]), train=train)
        logits = self.token_logits(masked.ids, segments, masked.picked, seeds=seeds["generator"])
        shown = self.replace(ids, masked, logits, examples)
        replaced = shown != ids  # a sample that equals the original is real
        scores = self.discriminator_head(self.backbone(shown, segments, seeds=seeds["dropout"]))

        losses = optax.sigmoid_binary_cross_entropy(scores, replaced.astype(jnp.float32))
        return masked_terms(logits, masked, train=train) | {
            "discriminator": Term.over(losses, real, self.settings.discriminator_weight),
            "replaced": Term.over(replaced, real, weight=0),
            "precision": Term.over(replaced, real & (scores > 0), weight=0),
            "recall": Term.over(scores > 0, replaced, weight=0),
        }
