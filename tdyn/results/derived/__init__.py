"""Tables that are worked out from the stored ones."""
