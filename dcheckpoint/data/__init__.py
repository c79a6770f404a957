"""Training data whose position is part of a checkpoint."""
