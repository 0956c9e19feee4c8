"""Atomic writes, the archive container and the stored file formats."""
