"""Lenses, rotations, plane transforms, projections and mesh warps. No I/O."""
