"""One decoder per family of image file formats."""
