# One of three schedules of equal compute with which RoBERTa's authors compared batch sizes, at base size.
# Source: Liu et al. 2019, arXiv 1907.11692, which reports a held-out perplexity of 3.99 on its own text.
# The comparison states no warm-up; this one is BERT's.

extends: roberta

steps: 1_000_000
batch_size: 256

optimizer:
  lr: 1e-4
  warmup: 0.01  # 10,000 steps
