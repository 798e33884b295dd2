"""Selection of the world frame."""
