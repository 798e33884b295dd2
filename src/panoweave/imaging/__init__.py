"""Array operations: rasters, resampling, interpolation grids, filters, correlation and tiles."""
