"""The state of a compilation, the disk cache, and who compiles what falls back."""
