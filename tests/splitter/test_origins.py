import torch
from torch import fx

from fusionbackend.splitter.origins import origin_of


def test_the_users_line_is_found_above_torchs_and_tritons_own():
    node = fx.Graph().call_function(torch.relu)
    files = ["/src/train.py", "/src/loss.py", "/packages/triton/runtime/jit.py", torch.nn.functional.__file__]
    node.meta["stack_trace"] = "".join(f'  File "{file}", line {n}, in f\n' for n, file in enumerate(files))
    origin = origin_of(node)
    assert (origin.file, origin.line) == ("/src/loss.py", 1)
