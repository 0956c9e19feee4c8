"""The parts of `tools.fit_hyperparameters`."""
