"""Inpainting of the pixels that no photo covers."""
