"""The training done between checkpoints: how much, and on which mix."""
