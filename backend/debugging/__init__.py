"""Finding out what is slow and what is wrong: `explain`, the check against eager, and repros."""
