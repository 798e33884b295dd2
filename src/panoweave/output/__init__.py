"""Output files: image encoders, metadata and tile pyramids."""
