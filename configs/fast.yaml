# Source: x
steps: 10_000
batch_size: 32
seq_len: 128
objective:
  name: mlm
  mask_rate: 0.3
  rows: full
model:
  style: modern
  size: mini
  dropout: 0
optimizer:
  name: muon
  lr: 3e-3
  warmup: 0.05
  decay: 0.4
  beta2: 0.95
  eps: 1e-8
  clip: 1.0
