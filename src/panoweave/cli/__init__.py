"""Command-line interface: a thin wrapper around the library."""
