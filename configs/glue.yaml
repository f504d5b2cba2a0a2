# BERT's settings for GLUE. They chose the rate from 2e-5 to 5e-5 for each task.
# Source: Devlin et al. 2019, arXiv 1810.04805, and run_classifier.py.
#
#   plm train glue init=bert-base-uncased data.train=train.tsv data.eval=dev.tsv out=DIR

extends: classify

epochs: 3
batch_size: 32
seq_len: 128

optimizer:
  lr: 2e-5
