"""Stages that only some jobs need: batches, video, arrays, stage scans and maps."""
