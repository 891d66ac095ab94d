"""Watches a run for its report: what Dynamo does, how often graphs are called, waits and NaNs."""
