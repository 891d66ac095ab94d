"""The rewrites, in the order in which they run. To add one, write its file and give it a line here."""

from fusionbackend.lowering.ir.stages import Stage
from fusionbackend.lowering.transforms.adapters import round_short_products, take_thin_products
from fusionbackend.lowering.transforms.attention.flags import flag_plain_scores
from fusionbackend.lowering.transforms.attention.sdpa import rewrite_attention
from fusionbackend.lowering.transforms.calls import inline_calls
from fusionbackend.lowering.transforms.chained_products import chain_products
from fusionbackend.lowering.transforms.early_copies import hoist_copies
from fusionbackend.lowering.transforms.experts.permutations import invert_permutations
from fusionbackend.lowering.transforms.experts.routing_weights import weigh_narrow_rows
from fusionbackend.lowering.transforms.float8.layers import choose_layers
from fusionbackend.lowering.transforms.float8.products import multiply_in_float8
from fusionbackend.lowering.transforms.float8.rounding import round_layers
from fusionbackend.lowering.transforms.heads.chunking import chunk_losses
from fusionbackend.lowering.transforms.joined_slices import join_slices
from fusionbackend.lowering.transforms.pooling import write_out_pooling
from fusionbackend.lowering.transforms.scatter_onto_sums import scatter_onto_sums
from fusionbackend.lowering.transforms.siblings import merge_siblings
from fusionbackend.lowering.transforms.wide_gradients import widen_gradients
from fusionbackend.lowering.transforms.written_attention.written_out import fuse_written_out_attention

# These keep exactly eager's gradient paths. Which results require grad is read off the program after them.
OPENING = [
    Stage("inline_calls", inline_calls),
]
BEFORE_DIFFERENTIATION = [
    Stage("attention", rewrite_attention),
    Stage("written_out_attention", fuse_written_out_attention),
    Stage("flag_plain_scores", flag_plain_scores),
    Stage("write_out_pooling", write_out_pooling),
    Stage("choose_float8_layers", choose_layers),
    Stage("merge_siblings", merge_siblings),
    Stage("weigh_narrow_rows", weigh_narrow_rows),
    Stage("invert_permutations", invert_permutations),
    Stage("chunk_losses", chunk_losses),
    Stage("take_thin_products", take_thin_products),
    Stage("round_float8_layers", round_layers),
]
ON_FORWARD = [
    Stage("multiply_in_float8", multiply_in_float8),
    Stage("round_short_products", round_short_products),
    Stage("hoist_copies", hoist_copies),
]
ON_BACKWARD = [
    Stage("take_thin_products", take_thin_products),
    Stage("round_short_products", round_short_products),
    Stage("join_slices", join_slices),
    Stage("multiply_in_float8", multiply_in_float8),
    Stage("chain_products", chain_products),
    Stage("widen_gradients", widen_gradients),
    Stage("scatter_onto_sums", scatter_onto_sums),
    Stage("hoist_copies", hoist_copies),
]
