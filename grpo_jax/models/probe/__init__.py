"""Whether a model gives each row of a tree what that row would get alone."""
