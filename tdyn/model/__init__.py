"""Checkpoints as running models: loading them, and reading and editing what their components write."""
