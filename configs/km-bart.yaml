# KM-BART's masked regions: an encoder and a decoder for a caption and its image's regions.
# Source: Xing et al. 2021, "KM-BART: Knowledge Enhanced Multimodal BART for Visual Commonsense Generation", arXiv
# 2101.00419, with the defaults of its authors' script, which starts from BART-base. Departures are listed in
# docs/regions.md. This schedule has not been run to its end here.
#
#   plm train km-bart init=facebook/bart-base data.train=features/ data.captions=captions.json out=DIR

epochs: 40
batch_size: 64
seq_len: 32

objective:
  name: km-bart

model:
  layers: 6  # in the encoder, and as many in the decoder
  attention_dropout: 0

optimizer:
  lr: 1e-5
  beta2: 0.999
