"""Feature detectors and descriptors with a common protocol."""
