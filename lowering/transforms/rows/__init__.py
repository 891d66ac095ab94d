"""Skips the rows whose gradients are zero, or that no result needs, such as padding."""
