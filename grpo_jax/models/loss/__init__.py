"""The loss and the log-probabilities of a whole model."""
