# StructBERT-base: BERT's masked tokens, shuffled trigrams, and next, previous or random as the second text.
# Source: Wang et al. 2020, "StructBERT", arXiv 1908.04577, whose authors released no pre-training code. The batch is
# BERT's. docs/methods.md says how we read the paper. This schedule has not been run to its end here.
#
#   plm train structbert data.train=TEXT out=DIR

extends: bert

phases: []

objective:
  name: structbert
  shuffle_rate: 0.05
  sentence_task: three-way

optimizer:
  warmup: 0.1
