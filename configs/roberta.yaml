# RoBERTa-base: the classic encoder, with the paper's large-batch schedule.
# Source: Liu et al. 2019, "RoBERTa: A Robustly Optimized BERT Pretraining Approach", arXiv 1907.11692.
# Departures are listed in docs/methods.md. This schedule has not been run to its end here.
#
#   plm train roberta data.train=TEXT out=DIR

steps: 500_000
batch_size: 8192
seq_len: 512

objective:
  name: mlm
  mask_rate: 0.15
  masks: dynamic
  rows: full-sentences

model:
  style: classic
  size: base
  dropout: 0.1
  norm_eps: 1e-5

tokenizer:
  vocab_size: 50_265

optimizer:
  name: adamw
  lr: 6e-4
  warmup: 0.048  # 24,000 steps
  decay: 1.0
  beta1: 0.9
  beta2: 0.98
  eps: 1e-6
  weight_decay: 0.01
