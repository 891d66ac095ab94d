"""Rewrites that make attention cost what its visible entries cost."""
