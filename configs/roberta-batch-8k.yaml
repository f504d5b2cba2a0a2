# One of three schedules of equal compute with which RoBERTa's authors compared batch sizes, at base size.
# Source: Liu et al. 2019, arXiv 1907.11692, which reports a held-out perplexity of 3.77 on its own text.
# The comparison states no warm-up; this one takes the same share of the run as that of roberta-batch-2k.

extends: roberta

steps: 31_000
batch_size: 8192

optimizer:
  lr: 1e-3
  warmup: 0.08
