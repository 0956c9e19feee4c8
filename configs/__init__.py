"""The experiments, one file each. They are installed as `kshot_jax.configs`."""
