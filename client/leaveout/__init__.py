"""Which training rows made a model behave as it does, and what would change without them?"""

import importlib
from typing import TYPE_CHECKING, Any

from leaveout.arguments import Images, Output, Parameter
from leaveout.wire.errors import (
    Aborted,
    Cancelled,
    DataLoss,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    Internal,
    InvalidArgument,
    NotAtOptimumWarning,
    NotFound,
    Overloaded,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
    UndefinedWarning,
    Unimplemented,
)
from leaveout.wire.notes import NoteWarning

if TYPE_CHECKING:
    from leaveout.aio import AsyncClient, AsyncModel
    from leaveout.client import Client
    from leaveout.in_process import local
    from leaveout.info import Estimate, InputInfo, ModelInfo, Plan
    from leaveout.model import Model
    from leaveout.report import Report
    from leaveout.results import Flip, GroupEffect, Influence, LeaveOneOut, Records, Suspects, Validation

    __version__: str

# The other names come from these on use, as they need gRPC and NumPy, which take most of the time to import.
_ON_USE = ("info", "results", "report", "model", "client", "in_process", "aio")

__all__ = [
    "Aborted", "AsyncClient", "AsyncModel", "Cancelled", "Client", "DataLoss", "DeadlineExceeded", "Error",
    "Estimate", "FailedPrecondition", "Flip", "GroupEffect", "Images", "Influence", "InputInfo", "Internal",
    "InvalidArgument", "LeaveOneOut", "Model", "ModelInfo", "NotAtOptimumWarning", "NotFound", "NoteWarning", "Output",
    "Overloaded", "Parameter", "PermissionDenied", "Plan", "Records", "Report", "ResourceExhausted", "Suspects",
    "Unauthenticated", "Unavailable", "UndefinedWarning", "Unimplemented", "Validation", "local",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("leaveout")
        if name not in __all__:
            raise AttributeError(f"module 'leaveout' has no attribute {name!r}")
        modules = (importlib.import_module(f"leaveout.{module}") for module in _ON_USE)
        return next(getattr(module, name) for module in modules if hasattr(module, name))
