"""Lens calibration from boards, and planar rectification."""
