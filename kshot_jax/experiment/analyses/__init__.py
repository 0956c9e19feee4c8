"""The additional analyses of the papers."""
