"""Generated matmuls, which do the elementwise work on their results before those reach memory."""
