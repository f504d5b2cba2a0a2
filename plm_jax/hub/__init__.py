"""Models from and to Hugging Face's format, without PyTorch or transformers."""
