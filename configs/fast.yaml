# The recipe that we recommend: the least time to a given held-out loss.
# Source: the encoder's layout and 30% masking are ModernBERT's (Warner et al. 2024, arXiv 2412.13663), and the
# optimizer is Muon (Jordan et al. 2024). The rates and the window are our own, tuned at the `tiny` and `mini` sizes;
# docs/performance.md has the results.
#
#   plm train fast data.train=TEXT out=DIR

steps: 10_000
fit_to_time: true
batch_size: 32
seq_len: 128

objective:
  name: mlm
  mask_rate: 0.3
  rows: full

model:
  style: modern
  size: mini
  window: 16  # without it, a model spends hundreds of steps learning to look at its neighbours
  dropout: 0

optimizer:
  name: muon
  lr: 3e-3
  fit_rates: true
  warmup: 0.05
  decay: 0.6
  beta2: 0.95
  eps: 1e-8
  clip: 1.0
