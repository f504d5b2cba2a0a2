# BERT-large.
# Source: Devlin et al. 2019, arXiv 1810.04805, which trains both sizes on one schedule.

extends: bert

model:
  size: large
