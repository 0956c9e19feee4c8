"""The default few-shot model, whose equations are in docs/method.md. Its functions take NumPy or JAX arrays."""
