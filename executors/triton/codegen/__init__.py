"""From regions to Triton source."""
