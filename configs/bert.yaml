# BERT-base: masked tokens and next-sentence prediction, at length 128 for nine tenths of the run and then at 512.
# Source: Devlin et al. 2019, "BERT: Pre-training of Deep Bidirectional Transformers", arXiv 1810.04805.
# Departures are listed in docs/methods.md. This schedule has not been run to its end here.
#
#   plm train bert data.train=TEXT out=DIR

steps: 1_000_000
batch_size: 256  # pairs
seq_len: 512
phases:
  - {until: 0.9, seq_len: 128}

objective:
  name: bert

model:
  style: classic
  size: base
  dropout: 0.1
  norm_eps: 1e-12

tokenizer:
  vocab_size: 30_522

optimizer:
  name: adamw
  lr: 1e-4
  warmup: 0.01  # 10,000 steps
  decay: 1.0
  beta1: 0.9
  beta2: 0.999
  eps: 1e-6
  weight_decay: 0.01
  clip: 1.0
