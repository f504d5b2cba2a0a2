# Self-training: a teacher labels sentences retrieved from a bank, and a student learns from those.
# Source: Du et al. 2021, "Self-training Improves Pre-training for Natural Language Understanding", arXiv 2010.02194.
# docs/self-training.md says where this recipe goes beyond the paper's, which is `sentaugment-paper`.
#
#   plm self-train sentaugment init=MODEL data.train=FILE data.eval=FILE data.bank=TEXT out=DIR

extends: classify

init: null  # `plm prepare` builds the bank without one
seeds: 3
batch_size: 16

objective:
  token_dropout: 0.15

student:
  epochs: 2

data:
  bank: ???
