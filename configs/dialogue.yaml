# Masked tokens plus ReplDisc on conversations, with vectors for turns and roles.
# Source: probably Zhang et al. 2021, "DialogueBERT", arXiv 2109.10480. Its settings could not be confirmed, so the
# optimizer is BERT's and the rest is ours; see docs/dialogue.md.
#
#   plm train dialogue init=MODEL data.train=chats.jsonl out=DIR

epochs: 10
batch_size: 32
seq_len: 256

objective:
  name: dialogue
  locate_weight: 1

optimizer:
  lr: 1e-4
  warmup: 0.1
  beta2: 0.999
  clip: 1.0
