"""What the user brings: a series of checkpoints, a probe of text, and the training exposure."""
