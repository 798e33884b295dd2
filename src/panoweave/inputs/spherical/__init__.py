"""Input from 360° cameras."""
