"""Exposure compensation and bracket fusion."""
