"""What ranks promise each other, and how they check it."""
