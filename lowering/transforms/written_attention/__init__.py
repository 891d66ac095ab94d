"""Finds attention that is written out with matmuls and a softmax."""
