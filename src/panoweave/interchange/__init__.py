"""Project, lens, control point, Fiji and Hugin files."""
