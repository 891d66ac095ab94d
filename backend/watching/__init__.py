"""Watches a run for its report: what Dynamo does, calls of graphs, waits, NaNs and wrong results."""
