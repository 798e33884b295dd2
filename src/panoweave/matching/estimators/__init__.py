"""Robust estimators with a common protocol: each finds the transform with the largest consensus set."""
