"""Jobs, executors, the pixel cache, spill files and atomic writes."""
