"""The loop that matches photos, fits cameras and validates the result."""
