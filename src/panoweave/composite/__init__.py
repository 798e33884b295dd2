"""Per-photo solutions that precede rendering: canvas, gains and seam masks."""
