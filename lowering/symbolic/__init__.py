"""Symbolic sizes, proofs about them, and strides."""
