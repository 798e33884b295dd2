"""Immutable types that are passed between stages."""
