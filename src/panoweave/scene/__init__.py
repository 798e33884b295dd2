"""Radiance fields from photos taken around an object. The entry point is `building.build_scene`."""
