"""Poses of photos that have no feature matches."""
