"""The public functions that need no pipeline."""
