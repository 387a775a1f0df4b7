"""Stopping a model before its logits."""
