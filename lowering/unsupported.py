"""Why work is left to eager PyTorch."""

import enum


class Reason(enum.Enum):
    UNSUPPORTED_OP = "unsupported_op"
    UNSUPPORTED_ARGUMENT = "unsupported_argument"
    UNSUPPORTED_TENSOR = "unsupported_tensor"
    DATA_DEPENDENT = "data_dependent"
    HIGHER_ORDER_OP = "higher_order_op"
    OWN_BACKWARD = "own_backward"
    GLOBAL_STATE = "global_state"
    ALIASING = "aliasing"
    UNEXPECTED_INPUT = "unexpected_input"
    COMPILER_ERROR = "compiler_error"
    DISABLED = "disabled"
    FORCED = "forced"

    @property
    def advice(self) -> str:
        return _ADVICE[self]


_ADVICE = {
    Reason.UNSUPPORTED_OP: "Write it with other ops, or wrap it in a torch.library custom op.",
    Reason.UNSUPPORTED_ARGUMENT: "Call it with other arguments, or try FUSIONBACKEND_FALLBACK=inductor.",
    Reason.UNSUPPORTED_TENSOR: "Use dense real tensors, or move these ops into a torch.library custom op.",
    Reason.DATA_DEPENDENT: "Read the number with .item() first and pass that, or use torch.where instead.",
    Reason.HIGHER_ORDER_OP: "If it is slow, write it with plain ops or torch.cond, or make it a custom op.",
    Reason.OWN_BACKWARD: "Put the backward's work into a custom op that has a fake kernel, and call that.",
    Reason.GLOBAL_STATE: "Move it out of the compiled function, since nothing can be fused across it.",
    Reason.ALIASING: "Write to a clone, or use the form of the op that returns a new tensor.",
    Reason.UNEXPECTED_INPUT: "Make the op's fake kernel return the real one's shape, strides and dtype.",
    Reason.COMPILER_ERROR: "This is a fault in fusionbackend. Please report it, with the repro.",
    Reason.DISABLED: "Unset FUSIONBACKEND_DISABLE to compile it.",
    Reason.FORCED: "Take it out of FUSIONBACKEND_FALLBACK_OPS to compile it.",
}


class Unsupported(Exception):
    """Raised by any stage that cannot reproduce eager's behaviour for an op."""

    def __init__(self, detail: str, reason: Reason = Reason.UNSUPPORTED_ARGUMENT) -> None:
        super().__init__(detail)
        self.detail = detail
        self.reason = reason
