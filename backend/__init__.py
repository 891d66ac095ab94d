"""A `torch.compile` backend: `torch.compile(model, backend="fusionbackend")`."""

from fusionbackend.errors import FusionBackendError, OptionError, StrictModeError
from fusionbackend.lowering.unsupported import Reason
from fusionbackend.pipeline import compile_graph
from fusionbackend.report import (
    FailureReport,
    GraphReport,
    PassReport,
    RegionReport,
    SubgraphReport,
)
from fusionbackend.report_output import clear_reports, reports
from fusionbackend.splitter import Fallback

__all__ = [
    "FailureReport",
    "Fallback",
    "FusionBackendError",
    "GraphReport",
    "OptionError",
    "PassReport",
    "Reason",
    "RegionReport",
    "StrictModeError",
    "SubgraphReport",
    "clear_reports",
    "compile_graph",
    "reports",
]
