"""Which inputs are copied to a fixed address. The choice needs no GPU."""

from types import SimpleNamespace

import torch

from fusionbackend.cudagraphs.staging import MovingInputs
from fusionbackend.executors.runtime.plan import Buffer


def moving_inputs(tensors):
    buffers = {f"a{i}": Buffer(tuple(x.shape), x.stride(), x.dtype) for i, x in enumerate(tensors)}
    plan = SimpleNamespace(inputs=list(buffers), buffers=buffers, gpu=torch.device("cpu"))
    return MovingInputs(plan, range(len(tensors)), tensors)


def test_an_input_is_copied_from_the_first_call_in_which_it_has_moved():
    table, batch = torch.ones(4), torch.ones(4)
    moving = moving_inputs([table, batch])
    assert moving.positions([table, batch.view(4)]) == []
    assert moving.positions([table, batch.clone()]) == [1]
    assert moving.positions([table, batch]) == [1]
    assert moving.positions([table.clone(), batch]) == [0, 1]


def test_a_new_batch_at_the_address_of_the_last_has_moved():
    memory = bytearray(16)
    moving = moving_inputs([torch.frombuffer(memory, dtype=torch.int32)])
    assert moving.positions([torch.frombuffer(memory, dtype=torch.int32)]) == [0]


def test_parameters_large_inputs_and_those_with_gaps_are_never_copied():
    def inputs():
        return [torch.nn.Parameter(torch.ones(4)), torch.empty(1 << 19), torch.ones(8)[::2]]

    assert moving_inputs(inputs()).positions(inputs()) == []
