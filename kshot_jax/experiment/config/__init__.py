"""The config fields, their flags and their validation."""
