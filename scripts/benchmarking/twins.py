"""Altered copies of a model that share its parameters, so that the model itself stays as it is."""

import copy
import dataclasses
import types
from typing import Any


def of(model: Any) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def with_flex_attention(model: Any) -> Any:
    twin = of(model)
    twin.set_attn_implementation("flex_attention")
    return twin


def with_liger(model: Any) -> Any:
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    twin = of(model)
    _apply_liger_kernel_to_instance(model=twin)
    return twin


def with_traceable_liger(model: Any) -> Any:
    """Liger's norms and SwiGLU. Its own patch calls SwiGLU through a function that Dynamo may not trace."""
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    def forward(mlp: Any, x: Any) -> Any:
        return mlp.down_proj(LigerSiLUMulFunction.apply(mlp.gate_proj(x), mlp.up_proj(x)))

    twin = of(model)
    _apply_liger_kernel_to_instance(model=twin, rope=False, swiglu=False, fused_linear_cross_entropy=False)
    for layer in twin.model.layers:
        layer.mlp.forward = types.MethodType(forward, layer.mlp)
    return twin


def like_our_float8(model: Any, recipe: str) -> Any:
    """torchao's matching recipe, on every layer that is wide enough for the `fp8` switch."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def is_wide(layer: Any, name: str) -> bool:
        return all(side >= 512 and side % 16 == 0 for side in layer.weight.shape) and "head" not in name

    config = Float8LinearConfig.from_recipe_name("rowwise" if recipe == "row" else "tensorwise")
    # Padding lets it take any number of tokens, but only with one scale for each tensor.
    config = dataclasses.replace(config, pad_inner_dim=recipe != "row")
    return convert_to_float8_training(of(model), module_filter_fn=is_wide, config=config)


def in_float8(model: Any) -> Any:
    """torchao's tensorwise recipe, which is its default. As it advises, the head stays in bfloat16."""
    from torchao.float8 import convert_to_float8_training

    return convert_to_float8_training(of(model), module_filter_fn=lambda _, name: name != "lm_head")
