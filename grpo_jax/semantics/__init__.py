"""What the loss means, shared by both packages. Imports only the standard library and NumPy."""
