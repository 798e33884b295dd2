"""Resampling and compositing of planned tiles."""
