"""Label table formats: a module for each dialect, one record type and one path resolver."""
