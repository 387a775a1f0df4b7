"""What torch.compile traces in place of the eager code. Eager calls never import it, nor the compiler."""
