# RoBERTa-large.
# Source: Liu et al. 2019, arXiv 1907.11692. This schedule has not been run to its end here.
#
#   plm plan roberta-large --accelerator v4 --count 256

extends: roberta

model:
  size: large

optimizer:
  lr: 4e-4
  warmup: 0.06  # 30,000 steps
