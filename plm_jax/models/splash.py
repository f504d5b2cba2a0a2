"""Splash attention, JAX's fused kernel for TPUs, on packed rows."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Float, Int

_LANES = 128  # every block of keys is a multiple of this
Heads = Float[Array, "B L N H"]


def attend(
    query: Heads,
    key: Heads,
    value: Heads,
    segments: Int[Array, "B L"],
    reach: int | None,
    causal: bool,
    key_segments: Int[Array, "B keys"] | None,
) -> Heads:
    _, length, heads, width = query.shape
    padded = -(-max(length, key.shape[1]) // _LANES) * _LANES
    block = next(size for size in (512, 384, 256, _LANES) if padded % size == 0)
    sides = reach, 0 if causal else reach
    mask = splash.FullMask((padded, padded)) if sides == (None, None) else splash.LocalMask((padded, padded), sides, 0)
    blocks = splash.BlockSizes(block, block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True)
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha_single_device(splash.MultiHeadMask([mask] * heads), block_sizes=blocks)

    both = (
        jnp.pad(own, ((0, 0), (0, padded - own.shape[1])), constant_values=-1)
        for own in (segments, segments if key_segments is None else key_segments)
    )
    query, key, value = (
        jnp.pad(x.transpose(0, 2, 1, 3), ((0, 0), (0, 0), (0, padded - x.shape[1]), (0, 0)))
        for x in (query * width**-0.5, key, value)
    )
    mixed = jax.vmap(kernel)(query, key, value, splash.SegmentIds(*both))
    return mixed[:, :, :length].transpose(0, 2, 1, 3)
