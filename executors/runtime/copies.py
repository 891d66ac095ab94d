"""Copies many small tensors in few launches."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from fusionbackend.lowering import torch_internals


def copy_together(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Each pair is a target and its source. Torch would copy a list of mixed dtypes one by one."""
    groups = defaultdict(list)
    for pair in pairs:
        groups[pair[0].dtype, pair[0].device].append(pair)
    for group in groups.values():
        targets, sources = map(list, zip(*group))
        if len(group) == 1:
            targets[0].copy_(sources[0])
        else:
            torch_internals.copy_each(targets, sources)
