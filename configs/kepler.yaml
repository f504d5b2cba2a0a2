# KEPLER: a knowledge graph's triples, with entities encoded from their descriptions, beside masked tokens.
# Source: Wang et al. 2021, "KEPLER: A Unified Model for Knowledge Embedding and Pre-trained Language Representation",
# arXiv 1911.06136, which starts from RoBERTa-base. For link prediction it has objective.margin=9 and epochs=30.
# Departures are listed in docs/graphs.md. This schedule has not been run to its end here.
#
#   plm train kepler init=roberta-base data.train=triples.tsv data.entities=descriptions.tsv out=DIR

epochs: 10
batch_size: 12_288
seq_len: 512

objective:
  name: kepler
  margin: 4

optimizer:
  lr: 6e-4
  lr_batch_size: 12_288
  warmup: 0.08
