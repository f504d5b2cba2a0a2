out: run
init: null
branch: null
seed: 0
steps: 4
epochs: null
batch_size: 4
seq_len: 32
phases: []
objective:
  name: bert
  mask_rate: 0.15
  mask_share: 0.8
  random_share: 0.1
  whole_word: false
  short_share: 0.1
model:
  style: classic
  size: base
  layers: 1
  width: 8
  heads: 1
  mlp_width: null
  max_positions: 32
  window: null
  rope_theta: null
  norm_eps: 1.0e-12
  dropout: 0.1
  attention_dropout: null
optimizer:
  name: adamw
  lr: 0.0001
  lr_batch_size: null
  muon_scale: 12.0
  warmup: 0.01
  decay: 1.0
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-06
  weight_decay: 0.01
  clip: 1.0
tokenizer:
  path: null
  vocab_size: 330
  sample_mb: 32.0
  lowercase: false
  strip_accents: false
  fold_compatible: false
  add_words: null
data:
  format: auto
  encoding: utf-8
  text: null
  language: en
  train:
  - corpus.txt
  eval: []
  general: []
  replay: 0.0
  held_out: 0.2
  held_out_mb: 1.0
eval:
  every: 1000
checkpoint:
  every: 500
  keep: 2
  keep_every: null
log:
  every: 10
hardware:
  precision: float32
  attention: auto
  micro_batch: null
  fsdp: 1
