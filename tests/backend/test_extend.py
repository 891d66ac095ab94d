"""Ops and executors from outside the package. The manual's examples run in test_docs.py."""

import pytest
import torch
from harness import only_graph

from fusionbackend import FusionBackendError, extend
from fusionbackend.extend import prims as P

pytestmark = pytest.mark.usefixtures("extensions_undone")


@torch.library.custom_op("extend_tests::blend", mutates_args=())
def blend(x: torch.Tensor, share: float, y: torch.Tensor) -> torch.Tensor:
    return (x * share + y).round()


blend.register_fake(lambda x, share, y: torch.empty_like(x))
blend.register_autograd(
    lambda ctx, g: (g * ctx.share, None, g.sum(0)),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "share", inputs[1]),
)


def test_an_op_with_a_rule_of_its_own_is_fused(fuser):
    extend.register_op(
        torch.ops.extend_tests.blend,
        lowering=lambda call, x, share, y: P.round(x * share + y),
        vjp=lambda g, x, share, y: (g * share, P.reshape(P.sum(g, dims=(0,)), shape=y.shape)),
    )
    fuser.check(lambda x, y: blend(x.sin(), 2.5, y) * x, fuser.randn(3, 4), fuser.randn(4))
    assert len(only_graph().subgraphs[0].passes[0].regions) == 1


def test_a_changed_rule_is_never_served_from_the_cache(cpu):
    for slope in (2.0, 3.0):
        torch._dynamo.reset()
        extend.register_op(
            torch.ops.aten.round, lambda call, x: P.round(x), lambda g, x, slope=slope: g * slope
        )
        x = cpu.randn(2)
        assert torch.autograd.grad(cpu.compile(lambda x: x.round().sum())(x), x)[0].tolist() == [slope] * 2


def test_an_executor_that_fails_hands_over(cpu):
    @extend.register_executor
    class Broken(extend.LibraryExecutor):
        name = "broken"

        def implementation(self, node):
            return (lambda x: 1 / 0) if node.prim is P.exp else None

    with pytest.warns(UserWarning, match="broken failed on exp"):
        cpu.check(lambda x: x.T.exp() * 2, cpu.randn(3, 4), executors="broken", strict=False)


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: extend.register_op(torch.sin, abs), "expected an overload"),
        (lambda: extend.register_op(torch.ops.aten.sin_, abs), "writes to an argument"),
        (lambda: extend.register_op(torch.ops.aten.special_i0e), "has no lowering yet"),
        (lambda: extend.register_executor(type("Other", (), {"name": "triton"})), "already an executor"),
        (lambda: extend.register_executor(type("Other", (), {"name": "a b"})), "lower-case identifier"),
    ],
)
def test_a_bad_registration_names_the_cause(register, message):
    with pytest.raises(FusionBackendError, match=message):
        register()
