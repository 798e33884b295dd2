"""Reads and writes Hugin's .pto projects."""
