"""One error class for each gRPC status code, raised alike by the client and the server."""

import re
from collections.abc import Iterable
from typing import ClassVar


class Error(Exception):
    """The base of every leaveout error."""

    code: ClassVar[str] = "UNKNOWN"

    def __init_subclass__(cls) -> None:
        if Error in cls.__bases__:  # each of these is named for its status, as NotFound is for NOT_FOUND
            cls.code = "_".join(re.findall("[A-Z][a-z]*", cls.__name__)).upper()


class InvalidArgument(Error, ValueError):
    """The request, the model or the rows are at fault."""


class NotFound(Error, LookupError):
    """No such model or version."""


class FailedPrecondition(Error):
    """The request cannot be served in the present state, as when no version is ready."""


class Aborted(Error):
    """Another call got in the way. Trying again is safe."""


class Unauthenticated(Error):
    """The token is missing or wrong."""


class PermissionDenied(Error):
    """The caller may not do this."""


class ResourceExhausted(Error):
    """Memory, disk or the queue is full."""


class Overloaded(ResourceExhausted):
    """The queue is full, so the call was turned away before it began. Trying again is safe."""


class DeadlineExceeded(Error):
    """The call's timeout passed."""


class Cancelled(Error):
    """The call was cancelled."""


class Unimplemented(Error):
    """The server cannot do this."""


class Unavailable(Error):
    """The server cannot be reached."""


class DataLoss(Error):
    """Stored or uploaded bytes are damaged."""


class Internal(Error):
    """A fault in leaveout itself."""


class NotAtOptimumWarning(UserWarning):
    """An estimator's weights are not at the minimum of its objective on the given rows."""


class UndefinedWarning(UserWarning):
    """Gives the reason for NaN in a plain array of scores."""


def from_status(code: str, message: str) -> Error:
    return next((kind for kind in Error.__subclasses__() if kind.code == code), Error)(message)


def listing(items: Iterable[object], most: int = 12) -> str:
    """Quotes items for a message, cutting a long list short."""
    quoted = [repr(item) for item in items]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest if quoted else "none"


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for use inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:400]
