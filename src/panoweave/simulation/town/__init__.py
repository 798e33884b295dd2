"""The synthetic town square."""
