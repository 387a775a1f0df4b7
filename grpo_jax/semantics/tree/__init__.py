"""The tree of distinct prefixes, and the passes that rows are scheduled into. It knows of no framework."""
