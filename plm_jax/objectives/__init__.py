"""One paper a file, beside the pieces that they share. Importing a file registers its objective."""

from plm_jax.objectives import bert, dialogue, electra, elmo, gpt, kepler, km_bart, roberta, structbert, uniter

__all__ = ["bert", "dialogue", "electra", "elmo", "gpt", "kepler", "km_bart", "roberta", "structbert", "uniter"]
