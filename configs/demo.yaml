# A small encoder in a few minutes on two CPU cores, from text that is already on the machine.
# Source: the `fast` preset, scaled down.
#
#   plm train demo

extends: fast

steps: 2000
batch_size: 48
seq_len: 64

data:
  train: "docstrings:"

model:
  size: tiny

tokenizer:
  vocab_size: 4096
