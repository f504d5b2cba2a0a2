# STS-B (similarity), with BERT's settings and GLUE's metric.
# Source: as for glue.
#
#   plm train glue-stsb init=bert-base-uncased data.train=train.tsv data.eval=dev.tsv out=DIR

extends: glue

objective:
  name: regress
  metric: spearman
