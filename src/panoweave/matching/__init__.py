"""Pair matches from features: pair selection, descriptor matching, robust estimation and verification."""
