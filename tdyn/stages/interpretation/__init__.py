"""The parts of the fit and lineage stages that say what was learned."""
