# UNITER: one encoder for a caption and its image's regions.
# Source: Chen et al. 2020, "UNITER: UNiversal Image-TExt Representation Learning", arXiv 1909.11740: the base model on
# COCO and Visual Genome, which starts from cased BERT. Its batch of 163,840 tokens and regions is about 3,072 examples.
# Departures are listed in docs/regions.md. This schedule has not been run to its end here.
#
#   plm train uniter init=bert-base-cased data.train=features/ data.captions=captions.json out=DIR

steps: 200_000
batch_size: 3072
seq_len: 62

objective:
  name: uniter

optimizer:
  lr: 5e-5
  warmup: 0.05
  clip: 5.0
