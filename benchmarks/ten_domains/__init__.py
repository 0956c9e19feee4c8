"""The modules of `benchmarks/domains.py`."""
