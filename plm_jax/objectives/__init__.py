"""One paper a file, beside the pieces that they share. Importing a file registers its objective."""

from plm_jax.objectives import bert, electra, elmo, gpt, roberta, structbert

__all__ = ["bert", "electra", "elmo", "gpt", "roberta", "structbert"]
