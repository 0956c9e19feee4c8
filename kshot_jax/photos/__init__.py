"""Teaching with photos and labelling them: what the `kshot` command does."""
