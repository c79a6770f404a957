"""Copies of a checkpoint: for Hugging Face, for `torch.load`, and native."""
