import torch
from torch import fx

from fusionbackend.splitter.origins import origin_of


def test_the_users_line_is_found_above_torchs_and_tritons_own():
    node = fx.Graph().call_function(torch.relu)
    files = ["/src/train.py", "/src/loss.py", "/packages/triton/runtime/jit.py", torch.nn.functional.__file__]
    node.meta["stack_trace"] = "".join(f'  File "{file}", line {n}, in f\n' for n, file in enumerate(files))
    origin = origin_of(node)
    assert (origin.file, origin.line) == ("/src/loss.py", 1)


def test_a_launch_that_is_a_graph_by_itself_is_reported_at_its_caller():
    launch, origins = {}, []
    exec(compile("def run(x):\n    return x + 1", "/packages/triton/runtime/jit.py", "exec"), launch)

    def backend(module, _):
        origins.extend(origin_of(node) for node in module.graph.nodes if node.op == "call_function")
        return module

    torch.compile(launch["run"], backend=backend)(torch.ones(1))
    assert [origin.file for origin in origins] == [__file__]
