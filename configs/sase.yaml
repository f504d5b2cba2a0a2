# Trains a sentence encoder on pairs of paraphrases, with a triplet loss and hard negatives.
# Source: Du et al. 2021, arXiv 2010.02194. The margin is ours, and docs/self-training.md lists the departures.
#
#   plm train sase init=MODEL data.train=pairs.tsv out=DIR

extends: classify

batch_size: 64
seq_len: 100

objective:
  name: sase
