"""A small transformer trained on a generated language: a series whose history is known."""
