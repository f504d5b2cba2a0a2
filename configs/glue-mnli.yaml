# MNLI (entailment, three classes), with BERT's settings and GLUE's metric.
# Source: as for glue.
#
#   plm train glue-mnli init=bert-base-uncased data.train=train.tsv data.eval=dev_matched.tsv out=DIR

extends: glue

objective:
  metric: accuracy
