"""Fine-tuning: objectives that learn from labelled records, and predict. Importing a file registers its task."""

from plm_jax.tasks import choice, classify, regress, sase, span, tag

__all__ = ["choice", "classify", "regress", "sase", "span", "tag"]
