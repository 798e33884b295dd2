"""Least squares, graph algorithms and nearest neighbors."""
