"""Finding a series' checkpoints, in a folder or on the hub."""
