"""Overlap and seam metrics, and the HTML report."""
