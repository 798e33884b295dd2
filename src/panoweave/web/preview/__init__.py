"""What the page displays of an item: tiles, thumbnails and the data of the overlays."""
