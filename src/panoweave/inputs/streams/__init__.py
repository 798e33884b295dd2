"""Sequential decoding and synchronization of the videos of a rig. Requires PyAV."""
