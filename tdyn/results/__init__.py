"""A finished run as tables and labelled arrays. Nothing here writes, or needs the checkpoints."""
