"""From Dynamo's nodes to a program: recording, views and writes, subgraphs."""
