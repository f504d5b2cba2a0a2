"""What a method is to the engine: a host half that makes examples and a device half that returns named terms."""

import functools
import importlib
import importlib.metadata
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import flax.linen as nn
import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Float

from plm_jax.data.batches import Stream
from plm_jax.data.corpus import Corpus
from plm_jax.data.material import Material
from plm_jax.data.tokenizer import Vocabulary
from plm_jax.errors import UserError
from plm_jax.models.architecture import Architecture, Network
from plm_jax.models.transformer import Compute
from plm_jax.settings import Config, Settings, parse
from plm_jax.transfer import Weights

Batch = Mapping[str, Mapping[str, Array]]  # stream, then field; the leading axis of each array is its rows


@flax.struct.dataclass
class Term:
    """A sum over targets and their number. A weighted term's count must not depend on the parameters."""

    total: Float[Array, ""]
    count: Float[Array, ""]
    weight: float = flax.struct.field(pytree_node=False, default=1.0)  # 0 makes it a metric

    @classmethod
    def over(cls, values: Array, chosen: Array, weight: float = 1.0) -> "Term":
        return cls(jnp.where(chosen, values, 0).sum(dtype=jnp.float32), chosen.sum(dtype=jnp.float32), weight)


Terms = dict[str, Term]


def summarize(terms: Terms) -> dict[str, float]:
    """On the host: the loss and each term's mean. A term without targets counts as 0."""
    means = {name: float(term.total) / max(float(term.count), 1) for name, term in terms.items()}
    return {"loss": sum(term.weight * means[name] for name, term in terms.items() if term.weight), **means}


def perplexity(figures: Mapping[str, float]) -> dict[str, float]:
    return {"perplexity": math.exp(min(figures["loss"], 700))}


class Objective(nn.Module):
    """The part that transfers between runs must be the submodule `backbone`; heads sit beside it."""

    settings: Any
    arch: Architecture
    vocabulary: Vocabulary
    compute: Compute

    Settings: ClassVar[type[Settings]] = Settings
    reads: ClassVar[type[Material]] = Corpus
    network: ClassVar[Network | None] = None  # that it needs; None takes any
    held_out_keeps: ClassVar[tuple[str, ...]] = ()  # settings that say what is measured, and are not of the recipe
    muon_scale: ClassVar[float | None] = None  # where it needs another default
    companion_key: ClassVar[str | None] = None  # a setting that may name a second model to start from

    @classmethod
    def from_scratch(cls, config: Config) -> dict[str, Any]:
        """Changes to `model` and `tokenizer` that give a new model its network, so that any preset can run it."""
        return {}

    @classmethod
    def inherited(cls, earlier: Mapping[str, Any], companion: Architecture | None) -> dict[str, Any]:
        """Settings that come with the weights. `earlier` are those of a starting model of the same objective."""
        return {}

    @classmethod
    def fitted(cls, settings: Any, corpus: Any) -> Any:
        """With what follows from the data, which `inherited` must give back. It refuses what the data cannot serve."""
        return settings

    @classmethod
    def check(cls, arch: Architecture, vocabulary: Vocabulary | None) -> None:
        if cls.network and cls.network != arch.network:
            raise UserError(
                f"This objective needs {cls.network}, and the model is {arch.network}. With init=, choose another "
                "objective; from scratch, another model.style."
            )
        if vocabulary and vocabulary.spelled != bool(arch.bilm):
            raise UserError(
                "ELMo, and no other model, reads whole words. It needs a tokenizer, or a store, made with "
                "tokenizer.words=true. Start from the text."
            )

    @nn.nowrap
    def settings_for(self, *, train: bool) -> Any:
        """Held-out text gets the defaults whatever the recipe, so that the losses of two runs can be compared."""
        return self.settings if train else self.Settings(**self.settings.model_dump(include={*self.held_out_keeps}))

    @nn.nowrap
    def streams(self, corpus: Any, seq_len: int, batch_size: int, *, train: bool) -> dict[str, Stream]:
        """The kinds of example in a batch, from what it `reads`: the training part, or else the held-out one."""
        raise NotImplementedError

    @nn.nowrap
    def inherit(self, weights: Weights, earlier: Mapping[str, Any], name: str) -> Weights:
        """What it takes from a starting model, whose `objective` section is `earlier`. `name` is its own."""
        return weights

    @nn.nowrap
    def adopt(self, companion: Weights) -> Weights:
        """What it takes from the second model."""
        return {}

    @nn.nowrap
    def networks(self, weights: Weights) -> dict[str, tuple[Architecture, Weights]]:
        """What an export holds, by subfolder."""
        return {"": (self.arch, weights)}

    @property
    def bulk(self) -> Architecture:
        """A network that needs about as much memory as all of its own."""
        return self.arch

    @nn.nowrap
    def parameters(self) -> int:
        """For a plan that has no data to build the network from."""
        return self.arch.parameters

    @nn.nowrap
    def flops(self, row_tokens: int) -> float:
        """For each token, forward and backward."""
        return self.arch.flops(row_tokens)

    @nn.nowrap
    def derived(self, figures: dict[str, float]) -> dict[str, float]:
        """Held-out figures that follow from the terms' means."""
        return {}

    @nn.nowrap
    def rank(self, figures: Mapping[str, float]) -> float | None:
        """How good a checkpoint with these held-out figures is. With None, the last one counts."""
        return None

    def __call__(self, batch: Batch, *, train: bool, progress: Array) -> Terms:
        """`progress` runs from 0 to 1 over the run. All randomness comes from the seeds in the batch."""
        raise NotImplementedError


_registry: dict[str, type[Objective]] = {}


def register[Kind: type[Objective]](name: str) -> Callable[[Kind], Kind]:
    def decorate(kind: Kind) -> Kind:
        _registry[name] = kind
        return kind

    return decorate


@functools.cache
def _import_installed() -> None:
    for package in "plm_jax.objectives", "plm_jax.tasks":
        importlib.import_module(package)
    for entry in importlib.metadata.entry_points(group="plm_jax.objectives"):
        entry.load()


def objectives() -> dict[str, type[Objective]]:
    """Ours, those of installed packages, and those that the running program registered. A config imports nothing."""
    _import_installed()
    return dict(_registry)


def resolve(section: Mapping[str, Any], origins: Mapping[str, str] | None = None) -> tuple[type[Objective], Settings]:
    """The class and validated settings that a config's `objective` section names."""
    values, known = dict(section), objectives()
    name = values.pop("name", "mlm")
    if not isinstance(name, str) or name not in known:
        raise UserError(f"objective.name={name}: no such objective. Choose from {', '.join(sorted(known))}.")
    return known[name], parse(known[name].Settings, values, "objective.", origins)
