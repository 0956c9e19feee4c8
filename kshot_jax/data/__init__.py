"""Data sets, images, splits and episodes."""
