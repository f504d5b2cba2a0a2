# The paper's few-shot experiment: 20 examples of each class, ten times as many hard pseudo-labels, and both together.
# Source: Du et al. 2021, arXiv 2010.02194, which has five draws of ten seeds each; here each seed is a draw.
#
#   plm self-train sentaugment-few-shot init=MODEL data.train=FILE data.test=FILE data.bank=TEXT out=DIR

extends: sentaugment-paper

seeds: 5

data:
  per_class: 20

select:
  ratio: 10
  keep: 0.01

student:
  labels: hard
  real_share: 0.09
