"""Replays passes as CUDA graphs.

A graph owns no memory. Each call allocates its buffers from torch as usual, and a graph is replayed only
if all of them have the addresses that it was captured with. So nothing that is still in use can be
overwritten, whatever the caller does between calls.
"""

from fusionbackend.cudagraphs.replay import Replayer

__all__ = ["Replayer"]
