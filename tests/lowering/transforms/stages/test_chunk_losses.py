"""The stage `chunk_losses` by itself: IR in, IR out."""

import pytest
import torch
from ir_programs import assert_positive, assert_same_values, nodes_of, run, sample, shapes_of
from stage_programs import CHECKPOINT, ROWS, cases, loss, staged

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Scope
from fusionbackend.lowering.symbolic.sizes import hint


@cases(
    plain=lambda: loss(),
    logits_read_after_a_summary=lambda: loss(lambda logits, peak: [P.sum(logits - peak, dims=(1,))]),
    slice_of_classes=lambda: loss(lambda logits, _: [P.sum(P.narrow(logits, 1, 0, 9), dims=(1,))]),
)
def test_a_head_and_its_loss_are_computed_in_chunks_of_rows(case):
    before = case()
    after = staged("chunk_losses", before)
    assert [(hint(rows), classes) for rows, classes in shapes_of(after, P.matmul)] == [(1024, 2100)] * 4
    assert all(value.shape != (ROWS, 2100) for node in after.nodes for value in node.outputs)
    assert after.outputs[0].node.scope == Scope()
    for rows in (5, 700):
        labels = torch.randint(2100, (rows, 1))
        assert_same_values(before, after, [*sample(before, rows=rows)[:3], labels], rows=rows)


def test_the_chunks_of_a_sum_take_their_gradients_at_once():
    after = staged("chunk_losses", loss(), needs_gradient=[True, True, True, False])
    assert len(nodes_of(after, P.matmul)) == 3 * 4
    assert after.outputs[0].made_by(P.shortcut)


def test_chunks_inside_a_checkpoint_keep_its_scope():
    after = staged("chunk_losses", loss(scope=CHECKPOINT))
    assert [node.scope for node in nodes_of(after, P.matmul)] == [CHECKPOINT] * 4


@pytest.mark.parametrize("label", [-1, 2100])
def test_a_label_that_is_no_class_is_still_an_error(label):
    after = staged("chunk_losses", loss())
    with pytest.raises(IndexError, match="out of bounds"):
        run(after, [*sample(after, rows=2)[:3], torch.tensor([[0], [label]])], rows=2)


@cases(
    logits_returned=lambda: loss(lambda logits, _: [logits]),
    sum_over_rows=lambda: loss(lambda logits, _: [P.sum(logits, dims=(0,))]),
    logits_asserted_on=lambda: loss(lambda logits, _: assert_positive(logits) or []),
    few_rows=lambda: loss(rows=16),
    few_classes=lambda: loss(rows=1 << 16, classes=1023),
)
def test_logits_that_are_small_or_needed_whole_are_not_chunked(case):
    before = case()
    assert staged("chunk_losses", before) is before


def test_a_loss_is_not_chunked_for_an_executor_that_compiles_slowly():
    before = loss()
    assert staged("chunk_losses", before, compiles_quickly=False) is before
