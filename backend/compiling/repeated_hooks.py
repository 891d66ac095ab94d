"""Keeps transformers from adding the same hook to a model at every step.

It adds one whenever checkpoints are switched on, which TRL's DPOTrainer does after each pass of its reference
model. Dynamo traces again for each new hook, and soon gives up and leaves the model in eager.
"""

import functools
import sys
from typing import Any


def drop_repeated_hooks() -> None:
    if module := sys.modules.get("transformers.modeling_utils"):
        _patch(module.PreTrainedModel)


@functools.cache
def _patch(kind: Any) -> None:
    enable = kind.enable_input_require_grads

    @functools.wraps(enable)
    def enable_once(model: Any) -> None:
        enable(model)
        for handle in getattr(model, "_require_grads_hooks", ()):
            hooks = handle.hooks_dict_ref()
            code = hooks[handle.id].__code__
            if sum(getattr(hook, "__code__", None) is code for hook in hooks.values()) > 1:
                handle.remove()

    kind.enable_input_require_grads = enable_once
