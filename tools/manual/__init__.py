"""Generators of the manual's reference pages. `python -m tools.manual` writes them."""
