"""Why work is left to eager PyTorch."""

import enum


class Reason(enum.Enum):
    UNSUPPORTED_OP = "unsupported_op"
    UNSUPPORTED_ARGUMENT = "unsupported_argument"
    UNSUPPORTED_TENSOR = "unsupported_tensor"
    DATA_DEPENDENT = "data_dependent"
    HIGHER_ORDER_OP = "higher_order_op"
    GLOBAL_STATE = "global_state"
    ALIASING = "aliasing"
    UNEXPECTED_INPUT = "unexpected_input"
    COMPILER_ERROR = "compiler_error"
    DISABLED = "disabled"


class Unsupported(Exception):
    """Raised by any stage that cannot reproduce eager's behaviour for an op."""

    def __init__(self, detail: str, reason: Reason = Reason.UNSUPPORTED_ARGUMENT) -> None:
        super().__init__(detail)
        self.detail = detail
        self.reason = reason
