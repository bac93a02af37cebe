"""The run folder on disk. This package alone knows the names and forms of its files."""
