"""Which training rows made a model behave as it does, and what would change without them?"""

import importlib
from typing import TYPE_CHECKING, Any

from leaveout.data.image_steps import Images
from leaveout.measures import Output, Parameter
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
    from leaveout.display.report import Report
    from leaveout.in_process import local
    from leaveout.info import Estimate, InputInfo, ModelInfo
    from leaveout.model import Model
    from leaveout.records import Records
    from leaveout.results import Flip, GroupEffect, Influence, LeaveOneOut, Suspects, Validation

    __version__: str

# These need gRPC and NumPy, which take most of the time to import.
_ON_USE = {
    "AsyncClient": "aio",
    "AsyncModel": "aio",
    "Client": "client",
    "local": "in_process",
    "Estimate": "info",
    "InputInfo": "info",
    "ModelInfo": "info",
    "Model": "model",
    "Records": "records",
    "Report": "display.report",
    "Flip": "results",
    "Suspects": "results",
    "Validation": "results",
    "GroupEffect": "results",
    "Influence": "results",
    "LeaveOneOut": "results",
}

__all__ = [
    "Aborted", "AsyncClient", "AsyncModel", "Cancelled", "Client", "DataLoss", "DeadlineExceeded", "Error",
    "Estimate", "FailedPrecondition", "Flip", "GroupEffect", "Images", "Influence", "InputInfo", "Internal",
    "InvalidArgument", "LeaveOneOut", "Model", "ModelInfo", "NotAtOptimumWarning", "NotFound", "NoteWarning", "Output",
    "Overloaded", "Parameter", "PermissionDenied", "Records", "Report", "ResourceExhausted", "Suspects",
    "Unauthenticated", "Unavailable", "UndefinedWarning", "Unimplemented", "Validation", "local",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("leaveout")
        if name not in _ON_USE:
            raise AttributeError(f"module 'leaveout' has no attribute {name!r}")
        return getattr(importlib.import_module(f"leaveout.{_ON_USE[name]}"), name)
