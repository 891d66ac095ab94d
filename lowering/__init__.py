"""The IR and its sizes, ATen to primitives, VJP rules, rewrites, and what to save for backward."""
