# ELECTRA-base: a generator fills masks, and a discriminator finds the tokens that it replaced.
# Source: Clark et al. 2020, "ELECTRA: Pre-training Text Encoders as Discriminators Rather Than Generators",
# arXiv 2003.10555. Departures are listed in docs/methods.md. This schedule has not been run to its end here.
#
#   plm train electra data.train=TEXT out=DIR

steps: 766_000
batch_size: 256
seq_len: 512

objective:
  name: electra
  mask_rate: 0.15
  generator_share: 0.3333

model:
  style: electra
  size: base
  dropout: 0.1
  norm_eps: 1e-12

tokenizer:
  vocab_size: 30_522

optimizer:
  lr: 2e-4
  warmup: 0.013055  # 10,000 steps
  beta2: 0.999
  weight_decay: 0.01
  clip: 1.0
