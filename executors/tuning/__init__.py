"""Timing regions, for `max-autotune`."""
