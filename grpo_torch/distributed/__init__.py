"""Calls on process groups."""
