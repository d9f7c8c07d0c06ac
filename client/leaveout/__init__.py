"""Which training rows made a model behave as it does, and what would change without them?"""

import importlib
from typing import TYPE_CHECKING, Any

from leaveout.errors import (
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
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
    UndefinedWarning,
    Unimplemented,
)
from leaveout.measures import Output, Parameter

if TYPE_CHECKING:
    from leaveout.client import Client
    from leaveout.in_process import local
    from leaveout.info import Estimate, InputInfo, ModelInfo
    from leaveout.model import Model
    from leaveout.results import GroupEffect, Influence, LeaveOneOut

# These need gRPC and NumPy, which take most of the time to import.
_ON_USE = {
    "Client": "client",
    "local": "in_process",
    "Estimate": "info",
    "InputInfo": "info",
    "ModelInfo": "info",
    "Model": "model",
    "GroupEffect": "results",
    "Influence": "results",
    "LeaveOneOut": "results",
}

__all__ = [
    "Aborted", "Cancelled", "Client", "DataLoss", "DeadlineExceeded", "Error", "Estimate", "FailedPrecondition",
    "GroupEffect", "Influence", "InputInfo", "Internal", "InvalidArgument", "LeaveOneOut", "Model", "ModelInfo",
    "NotAtOptimumWarning", "NotFound", "Output", "Parameter", "PermissionDenied", "ResourceExhausted",
    "Unauthenticated", "Unavailable", "UndefinedWarning", "Unimplemented", "local",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _ON_USE:
            raise AttributeError(f"module 'leaveout' has no attribute {name!r}")
        return getattr(importlib.import_module(f"leaveout.{_ON_USE[name]}"), name)
