"""Calls on a device mesh."""
