"""Tile planning and scheduling at full resolution."""
