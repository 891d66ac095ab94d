"""Plans as plain data, and the CUDA driver that their kernels run on."""
