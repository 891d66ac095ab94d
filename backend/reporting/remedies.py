"""What a summary tells users to do. In a table, the first pattern that the cause holds gives the remedy."""

import re
from collections.abc import Mapping


def matching(table: Mapping[str, str], cause: str) -> str | None:
    return next((remedy for pattern, remedy in table.items() if re.search(pattern, cause)), None)


WAIT_IN_LOOP = (
    "Keep the value in a tensor, as in total += loss.detach(), and read it only every ten steps or more."
)
WAIT_FOR_ALL = "Remove the call. To time steps, record a torch.cuda.Event in each and read them later."
WAIT_IN_TRAINER = "Pass logging_nan_inf_filter=False to TrainingArguments, and logging_steps of 10 or more."
WAIT_IN_PACKAGE = "The line is in an installed package. Look for its setting that logs or checks less often."
BREAK_IN_PACKAGE = (
    "The line is in an installed package. Mend the breaks in your own code first, since one break can bring "
    "out others. If it stays, compile the layers that this code calls, and not the whole model."
)
WAIT_IN_GRAPH = (
    "Keep the value in a tensor and all sizes fixed: compute with the tensor itself, "
    "choose with torch.where, and return what you want to log."
)
# The graph breaks that come from reading a tensor's values.
READS_VALUES = r"Tensor\.item\(\)|Tensor\.tolist|Data dependent operator|Dynamic shape operator"
BREAKS = {
    READS_VALUES: WAIT_IN_GRAPH,
    r"Data-dependent branching": "Compute both sides and choose with torch.where, or use torch.cond.",
    r"`print`|[Ll]ogg(er|ing)": "Return the values, and print or log them outside the compiled function.",
    r"graph_break\(\)": "Remove the call, or move it out of the compiled function.",
    r"disable": "Call it outside the compiled function, or take torch.compiler.disable off it.",
    r"": "Move this line out of the compiled function, or wrap its work in a torch.library custom op.",
}

GUARDS = {
    r"(size|stride) mismatch|\.size\(\)\[|\.stride\(\)\[": (
        "Compile with dynamic=True, or pad the inputs to a few fixed sizes."
    ),
    r"(dtype|requires_grad|rank|dispatch key set) mismatch": (
        "Give it the same dtype, device, rank and requires_grad at every call."
    ),
    r"GLOBAL_STATE": "Keep grad mode, autocast and torch's other settings the same at every call.",
    r"^len\(": "Keep the container's length fixed, or use it only outside the compiled function.",
    r"___check_(obj|type)_id|BACKEND_MATCH|deallocated": (
        "Create that function, class or object once, outside the loop, and use the same one at every call."
    ),
    r" == -?[\d.]+(e[-+]?\d+)?$": "Hold that number in a tensor, or read it only outside compiled code.",
    r"": "Keep what the guard names the same at every call, or use it only outside the compiled function.",
}
RAISE_LIMIT = "If only a few more variants exist, raise torch._dynamo.config.recompile_limit instead."

_AUTOCAST = "Run the model in bfloat16, for example under torch.autocast."
WIDE_ATTENTION = _AUTOCAST
WIDE_WRITTEN_OUT_ATTENTION = f"{_AUTOCAST} Or call scaled_dot_product_attention."
WRITTEN_OUT_ATTENTION = (
    "Call scaled_dot_product_attention, or else neither return nor reuse the scores and probabilities."
)
UNFUSED_ATTENTION = (
    "Give it float16 or bfloat16 and a head size that is a multiple of 8 and at most 128, "
    "outside sdpa_kernel and deterministic mode."
)
NO_CUDNN = "Run `fusionbackend doctor` for the command that installs it, and keep cudnn among the executors."
WHOLE_LOGITS = {
    r"are returned": "Compile one graph that returns only the loss, as in model(**batch).loss.",
    r"row by row": "Reduce each row of the logits first, or leave that op out while training.",
    r"selective checkpoint": "Leave the head and the loss out of the selective checkpoint.",
    r"first fusing executor": "Put triton before nvfuser in FUSIONBACKEND_EXECUTORS.",
}

_LESS_PADDING = "If those rows are padding, pack the sequences or put those of like length in one batch."
UNSKIPPED_ROWS = {
    r"^(matmul|bmm|baddbmm|einsum|softmax|scaled_dot_product_attention)$": (
        f"If this is attention, call scaled_dot_product_attention in bfloat16. {_LESS_PADDING}"
    ),
    r"": f"Leave the op out if the model can do without it. {_LESS_PADDING}",
}

NO_FLOAT8 = {
    r"fixed multiple": "Make the layer's numbers of inputs and outputs multiples of 16.",
    r"depends on data": "Give the layer all rows and mask its result, in place of picking rows before it.",
}

NO_CUDA_GRAPH = {
    r"sizes have not recurred|other sets of sizes": "Pad the batches to at most 8 different sizes.",
    r"new addresses": "Do not keep the outputs of earlier steps, and copy each large batch into one tensor.",
    r"caching allocator": "Unset PYTORCH_NO_CUDA_MEMORY_CACHING, and use torch's native allocator.",
    r"dispatch mode": "Call it outside any TorchDispatchMode, such as FlopCounterMode.",
    r"capture failed|not available": "Run `fusionbackend doctor`, which tries CUDA graphs on this card.",
}

FAILURE = "This is a fault in fusionbackend or in that executor's library. Please report it, with the repro."
FAULT = "Run the op in eager with FUSIONBACKEND_FALLBACK_OPS={op}, and please report this, with the repro."
FAULT_WITHOUT_OP = "Run in eager with FUSIONBACKEND_DISABLE=1, and please report this, with the repro."
NON_FINITE = {
    r"could not be run again": "Run that step on one GPU with less data, or uncompiled under detect_anomaly.",
    r"not when it is run again": (
        "Eager draws other random numbers, so try without dropout. If it stays, please report it."
    ),
    r"from outside the compiled": "Look at the data, the weights and the uncompiled code before this line.",
    r"writes": "Leave one element of each row unmasked, and do not pick or multiply masked ones.",
    r"^the gradient of": (
        "Keep the operand away from where the op's slope is infinite or undefined, as clamp(min=1e-6) does. "
        "A torch.where on the result does not help, since the gradient still passes through the op."
    ),
    r"": "Keep the operand inside the op's domain and its dtype's range, with clamp or by using float32.",
}
