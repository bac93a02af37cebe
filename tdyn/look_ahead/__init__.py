"""Training a copy of a checkpoint a little further, to see which way it is about to move. Nothing later is read."""
