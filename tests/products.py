"""What the tests of generated matmuls share."""

import fusionbackend


def regions():
    """Those of each pass."""
    return [
        each.regions for graph in fusionbackend.reports() for part in graph.subgraphs for each in part.passes
    ]


def generated(stem="matmul_"):
    """The names of such generated matmuls in each pass."""
    return [
        [x.name for x in each if x.executor == "triton" and x.name.startswith(stem)] for each in regions()
    ]


def library_products():
    names = ("matmul", "grouped_matmul", "grouped_outer", "thin_product")
    return [sum(x.count for x in each if x.executor == "torch" and x.name in names) for each in regions()]


def matrix(target, rng, rows, columns, dtype, scale=1.0):
    """In rows or in columns, with room to spare that keeps it aligned."""
    is_turned = rng.random() < 0.5
    outer, inner = (columns, rows) if is_turned else (rows, columns)
    x = (target.randn(outer, inner + -inner % 8 + 8, dtype=dtype, grad=False) * scale)[:, 8 : 8 + inner]
    return (x.T if is_turned else x).requires_grad_()
