"""Stored file formats. Every key is spelled out here, so renaming a class or field never changes a file."""
