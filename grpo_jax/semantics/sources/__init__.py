"""A source turns a call's inputs into log-probabilities, and slopes back into the inputs' gradients."""
