"""Scores, baselines, and user-defined methods on episodes."""
