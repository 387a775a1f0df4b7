"""Checking, timing and reporting."""
