"""Selection of the next matching strategy."""
