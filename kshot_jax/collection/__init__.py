"""One posterior over a whole collection, and the active learning, estimates and audits built on it."""
