# SentAugment as published: one student, which learns from the teacher's probabilities on retrieved sentences alone.
# Source: Du et al. 2021, arXiv 2010.02194. Its rate of 1e-5 is for RoBERTa-large; here it follows the model's width.
#
#   plm self-train sentaugment-paper init=MODEL data.train=FILE data.eval=FILE data.bank=TEXT out=DIR

extends: sentaugment

objective:
  token_dropout: 0

select:
  queries: label-average
  keep: 0.1
  sift: 1
  blend: false

student:
  labels: soft
  real_share: 0
  epochs: null
