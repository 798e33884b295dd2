"""Verification of fitted cameras on pixels, the repair of false matches, and the warnings that remain."""
