"""EXIF, XMP and OME metadata of output files."""
