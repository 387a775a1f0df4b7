"""The linear head. Start with `source`."""
