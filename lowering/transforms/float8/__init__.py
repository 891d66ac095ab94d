"""Runs large linear layers in float8: which ones, what their backward keeps, and their products."""
