"""Local mesh warps that compensate for parallax."""
