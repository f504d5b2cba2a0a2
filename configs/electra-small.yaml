# ELECTRA-small: 12 layers of width 256 over embeddings of width 128.
# Source: Clark et al. 2020, arXiv 2003.10555.

extends: electra

steps: 1_000_000
batch_size: 128
seq_len: 128

objective:
  generator_share: 0.25

model:
  size: null
  layers: 12
  width: 256
  embedding_width: 128

optimizer:
  lr: 5e-4
  warmup: 0.01
