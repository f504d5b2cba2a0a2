"""SentAugment (Du et al. 2021, arXiv 2010.02194): self-training on sentences retrieved from a bank."""
