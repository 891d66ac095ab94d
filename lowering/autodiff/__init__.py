"""VJP, the forward and backward passes, what to save, and second derivatives."""
