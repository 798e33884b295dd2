"""Geometric and photometric verification of photo pairs."""
