"""Counter-based randomness: a random number is a hash of what it is for and where it stands.

A value that depends on its example's seed alone is the same on any device, in any micro-batch and after any
restart. The hash takes two multiplications, so it fuses into its consumer and costs a fraction of Threefry.
The functions take NumPy and JAX arrays alike.
"""

import zlib
from typing import Any

import numpy as np

Bits = Any  # a uint32 array of NumPy or of JAX

_GOLDEN = np.uint32(0x9E3779B9)


def mix(bits: Bits) -> Bits:
    """MurmurHash3's finalizer: a bijection in which each input bit affects every output bit."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def fold(seeds: Bits, *counters: Bits | int | str) -> Bits:
    """New seeds, one for each combination of seed and counter under broadcasting. A string names a purpose."""
    for counter in counters:
        if isinstance(counter, str):
            counter = zlib.crc32(counter.encode())
        if isinstance(counter, int):
            counter = np.array([counter % 2**32])
        seeds = mix(seeds + (counter.astype(np.uint32) + np.uint32(1)) * _GOLDEN)
    return seeds


def root(seed: int) -> Bits:
    """The run's seed as a one-element array, hashed so that neighbouring seeds share nothing."""
    return mix(np.array([seed], np.uint32))


def uniform(bits: Bits) -> Any:
    """Float32 values in [0, 1)."""
    return (bits >> 8).astype(np.float32) * np.float32(2**-24)
