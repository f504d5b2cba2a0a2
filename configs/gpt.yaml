# The first GPT: each token from those before it.
# Source: Radford et al. 2018, "Improving Language Understanding by Generative Pre-Training". It trains for 100 epochs,
# with 2,000 steps of warm-up; the share here is that for a corpus of a billion tokens. Departures are listed in
# docs/methods.md. This schedule has not been run to its end here.
#
#   plm train gpt data.train=TEXT out=DIR

epochs: 100
batch_size: 64
seq_len: 512

objective:
  name: gpt

model:
  style: gpt
  size: base
  dropout: 0.1

tokenizer:
  vocab_size: 40_478

optimizer:
  lr: 2.5e-4
  warmup: 0.00066
  decay_shape: cosine
  beta2: 0.999
  eps: 1e-8
  weight_decay: 0.01
  clip: 1.0
