"""Turns recorded nodes, with their views and writes, into programs."""
