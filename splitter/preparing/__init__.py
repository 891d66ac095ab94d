"""Rewrites of Dynamo's graph that come before it is cut."""
