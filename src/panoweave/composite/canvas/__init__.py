"""Selection of the projection, orientation, boundary warp and crop."""
