"""Generated attention kernels, which skip the tiles that a mask hides."""
