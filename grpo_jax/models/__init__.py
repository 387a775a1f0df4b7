"""Running a whole model on the tree: what an adapter needs, and nothing else."""
