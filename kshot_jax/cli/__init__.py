"""The `kshot` command."""
