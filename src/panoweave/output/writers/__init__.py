"""One streaming writer per image file format."""
