"""Cuts a Dynamo graph into supported and fallback subgraphs, each fallback with its reason."""

from fusionbackend.splitter.facts import Fallback
from fusionbackend.splitter.origins import origin_of
from fusionbackend.splitter.split import Split, split_graph
from fusionbackend.splitter.stitching import Subgraph

__all__ = ["Fallback", "Split", "Subgraph", "origin_of", "split_graph"]
