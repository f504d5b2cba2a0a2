"""A decoder's continuation of a prompt. Keys and values are kept, so each new token is one pass of one position."""

import functools
import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jax.sharding import Mesh
from jaxtyping import Array, Float

from plm_jax.console import say
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.errors import UserError
from plm_jax.hardware import jit
from plm_jax.hashing import fold, root, uniform
from plm_jax.models.softmax import sample
from plm_jax.models.transformer import empty_cache
from plm_jax.objective import Objective
from plm_jax.settings import Settings
from plm_jax.sharding import everywhere

_PROMPT_STEP, _CACHE_STEP = 32, 128  # lengths are rounded up to these, so that few shapes are ever compiled


class Decoding(Settings):
    """Greedy, unless one of the three ways to sample is given."""

    tokens: pydantic.PositiveInt = 50
    temperature: Annotated[float, pydantic.Field(ge=0)] | None = None
    top_k: pydantic.PositiveInt | None = None
    top_p: Annotated[float, pydantic.Field(gt=0, le=1)] | None = None
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**32)] = 0


def next_token(logits: Float[Array, " V"], decoding: Decoding, dice: Float[Array, "2"]) -> Array:
    if decoding.temperature == 0 or not (decoding.temperature or decoding.top_k or decoding.top_p):
        return logits.argmax()
    logits /= decoding.temperature or 1
    if decoding.top_k:
        logits = jnp.where(logits >= jax.lax.top_k(logits, min(decoding.top_k, len(logits)))[0][-1], logits, -jnp.inf)
    if wanted := decoding.top_p:  # the fewest tokens that reach it; bisection finds their bound sooner than a sort
        shares = jax.nn.softmax(logits)

        def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (bounds[0] + bounds[1]) / 2
            is_enough = jnp.where(logits >= middle, shares, 0).sum() >= wanted
            return jnp.where(is_enough, middle, bounds[0]), jnp.where(is_enough, bounds[1], middle)

        logits = jnp.where(
            logits >= jax.lax.fori_loop(0, 30, halve, (logits.max() - 50, logits.max()))[0], logits, -jnp.inf
        )
    return sample(logits, dice)


def generate(objective: Objective, params: Any, mesh: Mesh, tokenizer: Tokenizer, prompt: str, how: Decoding) -> str:
    (ids,), limit = tokenizer.encode_texts([prompt]), objective.arch.max_positions
    if not 0 < len(ids) < limit:
        raise UserError(f"The prompt has {len(ids):,} tokens, and the model continues from 1 to {limit - 1:,}.")
    if (end := min(len(ids) + how.tokens, limit)) < len(ids) + how.tokens:
        say(f"The model has {limit:,} positions, which leaves room for {end - len(ids):,} tokens.")
    return tokenizer.decode_text([*ids.tolist(), *continuation(objective, params, mesh, ids, end, how)])


def continuation(objective: Objective, params: Any, mesh: Mesh, ids: np.ndarray, end: int, how: Decoding) -> list[int]:
    """The ids that follow, until there are `end` in all or the text ends."""

    def rounded(length: int, step: int) -> int:
        return min(objective.arch.max_positions, step * math.ceil(length / step))

    text = np.pad(ids.astype(np.int32), (0, rounded(end, _CACHE_STEP) - len(ids)))
    rule = how.model_copy(update={"tokens": 1, "seed": 0})
    program = _program(objective, mesh, rule, rounded(len(ids), _PROMPT_STEP))
    text, length = jax.device_get(program(params, text, len(ids), end, root(how.seed)))
    return [index for index in text[len(ids) : length].tolist() if index != objective.vocabulary.end]


@functools.lru_cache(16)
def _program(objective: Objective, mesh: Mesh, rule: Decoding, prompt_room: int) -> Any:
    vocabulary = objective.vocabulary
    allowed = np.arange(objective.arch.vocab_size) < vocabulary.size
    allowed[[index for index in vocabulary.special if index not in (vocabulary.end, vocabulary.unknown)]] = False

    def run(params: Any, text: Array, length: Array, end: Array, seed: Array) -> tuple[Array, Array]:
        def extend(text: Array, length: Array, cache: Any, positions: Array) -> tuple[Array, Array, Any]:
            inputs = text[positions][None], positions[None], (length - 1 - positions[:1])[None]
            variables = {"params": params, "cache": cache}
            logits, changed = objective.apply(variables, *inputs, method="next_logits", mutable="cache")
            dice = uniform(fold(seed, length[None], jnp.arange(2)))
            return (
                text.at[length].set(next_token(jnp.where(allowed, logits[0], -jnp.inf), rule, dice)),
                length + 1,
                changed["cache"],
            )

        def goes_on(state: tuple[Array, Array, Any]) -> Array:
            return (state[1] < end) & (state[0][state[1] - 1] != (-1 if vocabulary.end is None else vocabulary.end))

        # What the prompt's padding leaves in the cache is overwritten before any token can see it.
        cache = {"backbone": empty_cache(objective.arch, objective.compute, len(text))}
        state = extend(text, length, cache, jnp.arange(prompt_room))
        return jax.lax.while_loop(goes_on, lambda state: extend(*state, state[1][None] - 1), state)[:2]

    return jit(run, out_shardings=everywhere(mesh))
