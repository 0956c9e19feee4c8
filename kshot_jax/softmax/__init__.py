"""The model of the papers: a softmax head under a prior density over its rows."""
