"""Rewrites for tokens that are sorted by expert, multiplied in groups, weighted and put back."""
