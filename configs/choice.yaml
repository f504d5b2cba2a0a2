# Fine-tunes an encoder to pick one of several choices.
# Source: the batch of Devlin et al. 2019, arXiv 1810.04805, for SWAG.
#
#   plm train choice init=MODEL data.train=train.jsonl out=DIR

extends: classify

batch_size: 16

objective:
  name: choice
