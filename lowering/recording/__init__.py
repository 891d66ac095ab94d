"""Runs Dynamo's nodes on fake tensors, and notes the ATen calls that they make."""
