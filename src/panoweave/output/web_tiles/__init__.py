"""Tile pyramids for web viewers: Deep Zoom, cubemaps and HTML tours."""
