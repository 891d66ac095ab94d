"""Replaces attention that is written out with matmuls and a softmax by one fused node."""

from collections.abc import Mapping, Sequence

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Kind, Node, Program, Rewriter, TensorType, Value
from fusionbackend.lowering.transforms.attention.scoring import Scorer
from fusionbackend.lowering.transforms.written_attention.written_form import Finder, Scoring, WrittenAttention


def fuse_written_out_attention(program: Program, context: Context) -> Program:
    softmaxes = [node for node in program.nodes if node.prim is P.softmax_stats and node.output.rank > 2]
    if not any(context.scores_attention(node.output.device) for node in softmaxes):
        return program
    finder = Finder(program, context.needs_gradient)
    rewriter = Rewriter(program)
    scorer = Scorer(rewriter.builder, context)
    found = (match for stats in softmaxes for match in finder.around(stats))
    places = finder.places(
        [x for x in found if scorer.suits(*_operand_types(x), x.stats.origin.op == "flex_attention")]
    )

    def rule(node: Node, operands: list[Value]) -> Sequence[Value] | None:
        if node not in places:
            return None
        for match in places[node]:
            _replace(match, rewriter, scorer, finder)
        return [rewriter.values[result] for result in node.outputs]

    return rewriter.run(rule) if places else program


def _operand_types(match: WrittenAttention) -> tuple[TensorType, TensorType, TensorType]:
    (left, right, *_), weighting = match.scoring.matmul.inputs, match.weighting
    batch, heads, group, queries = match.scoring.route.sizes()
    _, channels, keys = right.shape
    value_channels = weighting.values.shape[1 if weighting.is_transposed else 2]
    return (
        left.type.with_shape((batch, heads * group, queries, channels)),
        right.type.with_shape((batch, heads, keys, channels)),
        weighting.values.type.with_shape((batch, heads, keys, value_channels)),
    )


def _replace(match: WrittenAttention, rewriter: Rewriter, scorer: Scorer, finder: Finder) -> None:
    """Enter the replacements of the last matmul, the statistics and the logsumexps."""
    scoring, weighting, copies = match.scoring, match.weighting, rewriter.values
    q, k, v = (type.shape for type in _operand_types(match))
    # These may not have been copied yet, and copying them changes the builder's origin and scope.
    values = rewriter[weighting.values]
    dropout = weighting.dropout
    seed = rewriter[dropout.draw.inputs[0]] if dropout else None
    rewriter.builder.enter(weighting.matmul)
    left, right = (copies[x] for x in scoring.matmul.inputs[:2])
    values = P.transpose(values) if weighting.is_transposed else values
    # The views between the matmuls show that these sizes are equal.
    values = P.restate(values, shape=(right.shape[0], *v[2:]))
    sinks = scoring.sinks and scoring.route.backwards(copies[scoring.sinks], (*q[:3], 1), columns=1)
    out, peak, total = scorer.attend(
        P.reshape(left, shape=q),
        P.transpose(P.reshape(right, shape=(*k[:2], k[3], k[2]))),
        P.reshape(values, shape=v),
        lambda products: _changed(products, scoring, copies, finder),
        sinks=sinks,
        dropout=dropout.probability if dropout else 0.0,
        seed=seed,
        stream=dropout.draw.params["stream"] if dropout else 0,
        is_safe=match.is_safe,
    )
    copies[weighting.matmul.output] = match.route_to_weights.forwards(out)
    peak, total = scoring.route.forwards(peak), scoring.route.forwards(total)
    copies.update(zip(match.stats.outputs, (peak, total)))
    copies.update((node.output, peak + P.log(total)) for node in match.logsumexps)


def _changed(products: Value, scoring: Scoring, copies: Mapping[Value, Value], finder: Finder) -> Value:
    """The user's elementwise work on the scores, all of it in the shape that `products` has."""
    changed: dict[Value, Value] = {}
    for value, route in scoring.routes.items():
        node = value.node
        assert node
        if node is scoring.matmul:
            addends = [route.backwards(copies[x], products.shape) for x in node.inputs[2:]]
            changed[value] = products + addends[0] if addends else products
        elif node.prim.kind is not Kind.POINTWISE or finder.is_idle(node):
            changed[value] = changed[node.inputs[0]]
        else:
            operands = [changed.get(x) or route.backwards(copies[x], products.shape) for x in node.inputs]
            (changed[value],) = products.builder.apply(node.prim, operands, node.params)
    return changed[scoring.scores]
