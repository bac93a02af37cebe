"""The parts of the fit stage."""
