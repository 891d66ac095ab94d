"""Our own attention kernels, behind a masked `scaled_dot_product_attention`."""

import pytest
import torch
import torch.nn.functional as F

import fusionbackend


def region_names():
    passes = (each for graph in fusionbackend.reports() for part in graph.subgraphs for each in part.passes)
    return [region.name for each in passes for region in each.regions if region.executor == "triton"]


MASKS = {
    "documents": lambda i, j, doc, keep: (j <= i) & (doc[:, None, :, None] == doc[:, None, None, :]),
    "left padding": lambda i, j, doc, keep: (j <= i) & keep[:, None, None],
}


@pytest.mark.parametrize("masking", MASKS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_masks_whose_expression_is_visible(triton, masking, dynamic):
    def attend(q, k, v, doc, keep):
        i, j = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)
        return F.scaled_dot_product_attention(q, k, v, MASKS[masking](i, j, doc, keep), enable_gqa=True)

    q, k, v = (triton.randn(2, heads, 200, 16, dtype=torch.float16) for heads in (4, 2, 2))
    position = torch.arange(200, device=triton.device)
    doc, keep = (position > triton.tensor([[30], [140]])).long(), position >= triton.tensor([[0], [70]])
    if dynamic:
        for x in (q, k, v):
            torch._dynamo.mark_dynamic(x, 2)
    triton.check_accuracy(attend, q, k, v, doc, keep)
    assert {"scored_attention", "scored_attention_backward"} <= set(region_names())
