"""What components read: the links between them, and the circuits that they make up."""
