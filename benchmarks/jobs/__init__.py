"""The jobs of `speed.py`. Each has `run(base, new)`, which prints its rows, and fails if the answers disagree."""
