"""The rewrites, in the order in which they run."""
