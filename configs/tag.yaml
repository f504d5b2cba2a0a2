# Fine-tunes an encoder to tag words: entities, parts of speech and the like.
# Source: Devlin et al. 2019, arXiv 1810.04805, which reads a word's tag from its first token.
#
#   plm train tag init=MODEL data.train=train.conll out=DIR

extends: classify

objective:
  name: tag
