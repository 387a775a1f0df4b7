"""Whether a model may take the tree, and what else its passes must allow for."""
