"""The pipeline behind `python -m kshot_jax.main`."""
