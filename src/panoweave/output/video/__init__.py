"""Video output. Requires PyAV."""
