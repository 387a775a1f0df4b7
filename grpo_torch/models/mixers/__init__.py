"""A hybrid's **mixers**: the modules other than attention in which a token reads those before it."""
