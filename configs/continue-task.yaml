# Adapts a trained encoder to a task's own texts, without their labels (TAPT).
# Source: Gururangan et al. 2020, arXiv 2004.10964, the setting for fewer than 5,000 examples.
# Its batch is 256 texts. Ours are packed, and 32 rows of 256 tokens hold as many of 32 tokens each.
#
#   plm train continue-task init=MODEL data.train=train.csv out=DIR

extends: continue

epochs: 100
batch_size: 32
seq_len: 256

objective:
  rows: doc-sentences

optimizer:
  lr: 1e-4
  lr_batch_size: 32
