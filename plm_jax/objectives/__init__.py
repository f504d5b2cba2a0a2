"""One paper a file, beside the pieces that they share. Importing a file registers its objective."""

from plm_jax.objectives import roberta

__all__ = ["roberta"]
