"""File discovery, decoding, previews, masks and video frames."""
