"""Camera pose estimation for scenes."""
