# One of three schedules of equal compute with which RoBERTa's authors compared batch sizes, at base size.
# Source: Liu et al. 2019, arXiv 1907.11692, which reports a held-out perplexity of 3.68 on its own text.
# The comparison states no warm-up; this one is from the authors' tutorial for the same batch and length.

extends: roberta

steps: 125_000
batch_size: 2048

optimizer:
  lr: 7e-4
  warmup: 0.08  # 10,000 steps
