"""The parts of a running model that tdyn watches and edits."""
