"""Feature extractors: the papers' CNNs and pretrained networks."""
