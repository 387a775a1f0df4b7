"""Running a causal language model on a batch of rows. Adapters use what this module exports, and nothing else."""
