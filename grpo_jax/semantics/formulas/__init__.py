"""The arithmetic, written once. Both frameworks run it, and both kernel languages compile it."""
