"""Registration of tiles from a motorized stage: translations only, without feature matching."""
