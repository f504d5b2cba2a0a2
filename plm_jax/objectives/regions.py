"""Masked regions: the piece that UNITER and KM-BART share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pydantic
from jaxtyping import Array, Bool, Float

from plm_jax.data.arrays import Arrays
from plm_jax.data.images import Images
from plm_jax.data.material import Material
from plm_jax.data.packing import Layout
from plm_jax.errors import UserError
from plm_jax.hashing import fold, uniform
from plm_jax.models.architecture import Architecture
from plm_jax.models.transformer import Picked, pick
from plm_jax.objective import Term
from plm_jax.objectives.masking import Examples, Flags, choose, put
from plm_jax.objectives.tokens import MaskedTokens, MaskSettings
from plm_jax.settings import Share
from plm_jax.transfer import Weights, without_unfit

_LACKING = {
    "captions": "captions, which data.captions would give",
    "classes": "a class for each region, as LXMERT's TSV and UNITER's npz files have",
    "distributions": "the detector's distribution over classes, as `soft_labels` in npz files",
}


class RegionSettings(MaskSettings):
    regions: pydantic.PositiveInt = 100  # the most of an image
    region_rate: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.15  # the share that is chosen
    zero_share: Share = 0.9  # of the chosen regions; the rest stay
    features: pydantic.PositiveInt | None = None  # the detector's number of them; found if unset
    classes: pydantic.PositiveInt | None = None  # the detector's number of them; found if unset


@flax.struct.dataclass
class MaskedRegions:
    features: Float[Array, "B L F"]  # what the network sees
    chosen: Flags
    zeroed: Flags
    picked: Picked
    used: Bool[Array, "B K"]


def distribution_term(logits: Float[Array, "B K C"], fields: Mapping[str, Array], masked: MaskedRegions) -> Term:
    """KL(detector ‖ model), summed over classes."""
    wanted = pick(fields["distributions"], masked.picked).astype(jnp.float32)
    wanted /= wanted.sum(axis=-1, keepdims=True).clip(1e-6)  # they are stored in half precision
    return Term.over(optax.kl_divergence(jax.nn.log_softmax(logits), wanted), masked.used)


def accuracy_term(logits: Float[Array, "B K C"], fields: Mapping[str, Array], masked: MaskedRegions) -> Term:
    """Of the regions that were hidden. Class 0, the background, is no answer."""
    right = 1 + logits[..., 1:].argmax(axis=-1) == pick(fields["classes"], masked.picked)
    return Term.over(right, masked.used & pick(masked.zeroed, masked.picked), weight=0)


class WithRegions(MaskedTokens):
    reads: ClassVar[type[Material]] = Images
    # Matrices that have a row for each feature, and biases that have an entry for each class.
    by_feature: ClassVar[tuple[str, ...]]
    by_class: ClassVar[tuple[str, ...]]

    @classmethod
    def inherited(cls, earlier: Mapping[str, Any], companion: Architecture | None) -> dict[str, Any]:
        return {key: earlier[key] for key in ("features", "classes") if key in earlier}

    @classmethod
    def fitted(cls, settings: Any, corpus: Images) -> Any:
        part = corpus.part(train=True)
        classes = [_classes(own) for own in (part, corpus.held_out) if own]
        classes += [settings.classes or 0] * ("distributions" not in part)  # a file need not show every class
        return settings.model_copy(update={"features": part["features"].shape[1], "classes": max(classes) or None})

    @nn.nowrap
    def inherit(self, weights: Weights, earlier: Mapping[str, Any], name: str) -> Weights:
        sizes = dict.fromkeys(self.by_feature, self.settings.features)
        return without_unfit(weights, sizes | dict.fromkeys(self.by_class, self.settings.classes))

    @nn.nowrap
    def layout(self, part: Arrays, text: int, needs: Mapping[str, str], tokens: Any, facts: Any) -> Layout:
        """`text` counts an example's other tokens. `needs` has a message for each need, with {} for the need."""
        for need, reason in needs.items():
            if not (len(part["tokens"]) if need == "captions" else need in part):
                raise UserError(reason.format(f"needs {_LACKING[need]}, and these files have none"))
        own = self.settings
        classes = _classes(part) if "classes" in needs else own.classes
        is_unfit = classes != own.classes if "distributions" in needs else (classes or 0) > (own.classes or 0)
        if part["features"].shape[1] != own.features or is_unfit:
            raise UserError(
                f"These regions have other features or classes than the model, which has {own.features} and "
                f"{own.classes}. Use its detector's files, or train with a higher objective.classes."
            )
        names = "features", "boxes", *(name for name in ("classes", "distributions") if name in needs)
        tokens |= {name: np.zeros(part[name].shape[1:], part[name].dtype) for name in names}
        regions = np.diff(part["images"]).clip(max=own.regions)
        length = 8 * -(-(text + int(regions.max())) // 8)
        tokens |= {"ids": np.int32(self.vocabulary.pad), "is_region": np.False_}
        return Layout(
            length, 2 * length // int(regions.mean() + min(text, 4 + np.diff(part["texts"]).mean())), tokens, facts
        )

    def mask_regions(self, fields: Mapping[str, Array], open_: Flags, examples: Examples, train: bool) -> MaskedRegions:
        """Chooses among the `open_` regions. Their boxes stay."""
        settings, examples = self.settings_for(train=train), examples.replace(seeds=fold(examples.seeds, "regions"))  # type: ignore[attr-defined]
        picked, used = choose(open_, None, examples, settings.region_rate)
        chosen = put(jnp.zeros_like(open_), picked, used, True)
        zeroed = chosen & (uniform(examples.token_seeds("fate")) < settings.zero_share)
        features = jnp.where(zeroed[..., None], 0, fields["features"]).astype(self.compute.dtype)
        return MaskedRegions(features, chosen, zeroed, picked, used)


def _classes(part: Arrays) -> int:
    if "distributions" in part:
        return part["distributions"].shape[1]
    return int(part["classes"].max()) + 1 if "classes" in part else 0
