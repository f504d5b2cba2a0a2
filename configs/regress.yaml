# Fine-tunes an encoder to give a text or a pair a number.
# Source: as for classify.
#
#   plm train regress init=MODEL data.train=train.csv out=DIR

extends: classify

objective:
  name: regress
