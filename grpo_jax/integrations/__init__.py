"""Adapters for JAX trainers. Each module imports its trainer, so none is imported here."""
