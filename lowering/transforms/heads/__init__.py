"""An output head and its loss, computed a few rows at a time so that the full logits never exist."""
