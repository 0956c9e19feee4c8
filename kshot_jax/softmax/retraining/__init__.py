"""Multi-set retraining: many softmax heads, each on its own set of base classes."""
