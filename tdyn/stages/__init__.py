"""One module for each stage. A stage reads earlier results from `run_folder`, and writes its own there."""
