"""Seam masks."""
