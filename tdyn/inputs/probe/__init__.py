"""The text on which every checkpoint is run."""
