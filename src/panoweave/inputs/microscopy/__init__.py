"""Microscope acquisitions."""
