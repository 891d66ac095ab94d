"""What forward keeps for backward."""

import torch
import torch.nn.functional as F
from harness import only_graph
from torch.utils.checkpoint import checkpoint


def saved_bytes(cpu, function, *args):
    cpu.compile(function)(*args)
    return only_graph().subgraphs[0].saved_bytes


def test_a_pointwise_chain_saves_only_its_inputs(cpu):
    assert (
        saved_bytes(cpu, lambda a, b: (F.silu(a) * b).tanh().exp() * 2, cpu.randn(64, 64), cpu.randn(64, 64))
        == 0
    )


def test_the_cut_takes_the_narrow_side_of_a_cast(cpu):
    x, w = cpu.randn(64, 32, dtype=torch.bfloat16), cpu.randn(32, 128, dtype=torch.bfloat16)
    assert saved_bytes(cpu, lambda x, w: (x @ w).float().sin().cos().sum(), x, w) == 64 * 128 * 2


def test_cross_entropy_keeps_no_copy_of_the_logits(cpu):
    logits, labels = cpu.randn(16, 4000, dtype=torch.bfloat16), cpu.randint(0, 4000, 16)
    assert saved_bytes(cpu, lambda x, y: F.cross_entropy(x.float(), y), logits, labels) <= 16 * 16


def test_dropout_keeps_its_seed_and_not_its_mask(cpu):
    assert saved_bytes(cpu, lambda x: F.dropout(x, 0.3) * 2, cpu.randn(64, 64)) == 8


def test_a_checkpoint_keeps_only_what_crosses_its_border(cpu):
    def block(x, w):
        return ((x @ w).tanh() @ w.T).sin()

    def function(x, w):
        return checkpoint(block, checkpoint(block, x, w, use_reentrant=False), w, use_reentrant=False) * 2

    cpu.check(function, cpu.randn(8, 4), cpu.randn(4, 256), tolerance={"rtol": 1e-3, "atol": 1e-3})
    assert only_graph().subgraphs[0].saved_bytes == 8 * 4 * 4
