"""Compiling and launching Triton source."""
