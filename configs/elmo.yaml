# ELMo at its original size: cells of 4,096 projected to 512 in each direction, over 2,048 character filters.
# Source: Peters et al. 2018, "Deep contextualized word representations", arXiv 1802.05365, and its authors' bilm-tf.
# Departures are listed in docs/methods.md. This schedule has not been run to its end here.
#
#   plm train elmo data.train=TEXT out=DIR

epochs: 10
batch_size: 60  # the 7,680 words of the authors' three GPUs
seq_len: 128

objective:
  name: elmo
  samples: 8192

model:
  style: elmo
  size: large
  dropout: 0.1

tokenizer:
  words: true
  vocab_size: 793_471
  sample_mb: 1000

optimizer:
  name: adagrad
  lr: 0.2
  warmup: 0
  decay: 0
  weight_decay: 0
  clip: 0.5  # their 10, on a loss that is 20 times ours
