"""Radiance field networks and their trainer."""
