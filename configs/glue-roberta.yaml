# RoBERTa's settings for GLUE's large tasks. MRPC and CoLA take batch_size=16; RTE and STS-B also optimizer.lr=2e-5.
# Source: Liu et al. 2019, arXiv 1907.11692, and fairseq's fine-tuning configs.
#
#   plm train glue-roberta init=roberta-base data.train=train.tsv data.eval=dev.tsv out=DIR

extends: classify

epochs: 10
batch_size: 32
seq_len: 512

optimizer:
  lr: 1e-5
  warmup: 0.06
  beta2: 0.98
  weight_decay: 0.1
  clip: null
