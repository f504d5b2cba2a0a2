# Fine-tunes an encoder to find the answer to a question in a context.
# Source: the window of BERT's run_squad.py (Devlin et al. 2019, arXiv 1810.04805).
#
#   plm train span init=MODEL data.train=squad.json out=DIR

extends: classify

seq_len: 384

objective:
  name: span
