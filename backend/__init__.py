"""A `torch.compile` backend: `torch.compile(model, backend="fusionbackend")`."""

# Every `import torch` imports this package, for `autoload`. So nothing here loads until it is used.
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusionbackend.errors import FusionBackendError as FusionBackendError
    from fusionbackend.errors import OptionError as OptionError
    from fusionbackend.errors import StrictModeError as StrictModeError
    from fusionbackend.explanation import explain as explain
    from fusionbackend.lowering.unsupported import Reason as Reason
    from fusionbackend.pipeline import compile_graph as compile_graph
    from fusionbackend.reporting.document import Report as Report
    from fusionbackend.reporting.output import clear_reports as clear_reports
    from fusionbackend.reporting.output import current_report as current_report
    from fusionbackend.reporting.output import reports as reports
    from fusionbackend.reporting.records import CheckReport as CheckReport
    from fusionbackend.reporting.records import FailureReport as FailureReport
    from fusionbackend.reporting.records import Finding as Finding
    from fusionbackend.reporting.records import GraphReport as GraphReport
    from fusionbackend.reporting.records import PassReport as PassReport
    from fusionbackend.reporting.records import Profile as Profile
    from fusionbackend.reporting.records import RegionReport as RegionReport
    from fusionbackend.reporting.records import SubgraphReport as SubgraphReport
    from fusionbackend.splitter import Fallback as Fallback

_HOMES = {
    "explanation": ["explain"],
    "errors": ["FusionBackendError", "OptionError", "StrictModeError"],
    "lowering.unsupported": ["Reason"],
    "pipeline": ["compile_graph"],
    "reporting.records": [
        "CheckReport",
        "FailureReport",
        "Finding",
        "GraphReport",
        "PassReport",
        "Profile",
        "RegionReport",
        "SubgraphReport",
    ],
    "reporting.document": ["Report"],
    "reporting.output": ["clear_reports", "current_report", "reports"],
    "splitter": ["Fallback"],
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
