"""What a sample of the overlaps reveals about a stage scan: its grid, scale, axes and stage error."""
