# Adapts a trained encoder to a domain (DAPT). Architecture, tokenizer and dropout come with `init`.
# Source: Gururangan et al. 2020, "Don't Stop Pretraining", arXiv 2004.10964.
#
#   plm train continue init=roberta-base data.train=TEXT out=DIR

init: ???
steps: 12_500
batch_size: 2048
seq_len: 512

objective:
  name: mlm
  mask_rate: 0.15

optimizer:
  name: adamw
  lr: 5e-4
  lr_batch_size: 2048
  warmup: 0.06
  decay: 1.0
  beta1: 0.9
  beta2: 0.98
  eps: 1e-6
  weight_decay: 0.01
