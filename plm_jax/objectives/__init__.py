"""One paper a file, beside the pieces that they share. Importing a file registers its objective."""

from plm_jax.objectives import bert, roberta

__all__ = ["bert", "roberta"]
