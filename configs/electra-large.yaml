# ELECTRA-large, on the shorter of the paper's two schedules.
# Source: Clark et al. 2020, arXiv 2003.10555.

extends: electra

steps: 400_000
batch_size: 2048

objective:
  mask_rate: 0.25
  generator_share: 0.25

model:
  size: large

optimizer:
  warmup: 0.025
