# CoLA (acceptability), with BERT's settings and GLUE's metric.
# Source: as for glue.
#
#   plm train glue-cola init=bert-base-uncased data.train=train.tsv data.eval=dev.tsv out=DIR

extends: glue

objective:
  metric: mcc

data:  # its files have no header
  text: 4
  label: 2
