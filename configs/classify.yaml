# Fine-tunes an encoder to classify a text or a pair. The length of the run, the rate and the evaluations follow from
# the data and the model; docs/tasks.md says how.
# Source: the optimizer of Devlin et al. 2019, arXiv 1810.04805.
#
#   plm train classify init=MODEL data.train=train.csv out=DIR

init: ???
batch_size: 32
seq_len: 256

objective:
  name: classify

optimizer:
  warmup: 0.1
  beta2: 0.999
  weight_decay: 0.01
  clip: 1.0

data:
  held_out: 0.1

checkpoint:
  keep: 1
